// What another rank sends, or a saved output holds, is refused or gives valid results.
// Real traffic between two ranks is recorded once, and each input damages it.
#include "runner/outputs/manifest.h"
#include "samedraw/dp/merged_batch.h"
#include "samedraw/dp/outputs.h"
#include "samedraw/dp/sharded_runner.h"
#include "tests/dp/ranks.h"
#include "tests/fuzz/input.h"

namespace samedraw::fuzz {
namespace {

using testing::GroupPtr;
using testing::kVocabSize;

void check(const Output& output) {
  for (const Manifest::Entry& entry : output.manifest->entries) {
    // Such a prompt is legal, but its list would use up the fuzzer's memory.
    if (entry.request && entry.request->prompt_length > 1 << 12) return;
  }
  const Lists lists = output.tolists();
  for (const TokenIds& tokens : lists.sampled_token_ids) {
    for (const int token : tokens) {
      require(token >= 0 && token < output.manifest->vocab_size, "ids are in the vocabulary");
    }
  }
  for (const FinishReason reason : lists.finish_reasons) {
    require(static_cast<std::size_t>(reason) < kFinishReasonNames.size(), "reasons have names");
  }
  if (output.manifest->bytes() > 1 << 20) return;
  try {
    const Bytes saved = to_bytes(output);
    require(to_bytes(from_bytes(saved)) == saved, "a saved output opens as it was");
  } catch (const std::invalid_argument& error) {
    require(false, error.what());
  }
}

// The first is small enough to travel in a frame, and the second is not.
const Output& output_of(int rank, bool large) {
  static const std::array<Output, 3> outputs = {
      testing::sample_requests({3, -1}), testing::sample_requests({4, -1, 15}),
      testing::sample_requests({1, 2, 7, 10, 13, 19, 25, 31, 37, 43, 49, 55, 61, 67})};
  return outputs[rank == 0 ? 0 : 1 + static_cast<int>(large)];
}

void gather_small(const GroupPtr& group) {
  check(*dp::gather(*group, output_of(group->rank(), false)));
}

void gather_large(const GroupPtr& group) {
  check(*dp::gather(*group, output_of(group->rank(), true)));
}

void gather_elsewhere(const GroupPtr& group) {
  dp::gather(*group, output_of(group->rank(), false), 1);
}

void scatter(const GroupPtr& group) {
  check(dp::scatter(*group, &output_of(1, false), {{"request 15", {}, "request 4"}, {}}, 1));
}

template <dp::OnError kOnError>
void gather_requests(const GroupPtr& group) {
  const std::array<std::int32_t, 6> masks = {-1, -1, 6, 1, -1, -1};
  Runner runner({.vocab_size = kVocabSize, .max_num_reqs = 2, .seed = 1});
  runner.add_request("old", {}, {});
  dp::RankStep step;
  if (group->rank() == 1) {
    SamplingParams params = testing::params_of_request(7);
    params.logit_bias = {{1, 2.0}};
    params.bad_words_token_ids = {{1, 2}};
    params.filter_order = filter_preset("llama.cpp");
    step = {
        {"new", {}}, {{5}, {}}, {{"new", {1, 2}, params, {3}}}, {"old"}, {masks.data(), 3, 2, 2}};
    if (kOnError == dp::OnError::fail) step.refused = {{"bad", "why"}};
  }
  const auto batch = dp::gather_requests(*group, &runner, step, 4, 0, kOnError);
  if (!batch) return;
  try {
    check(runner.step(dp::view(batch->req_ids), testing::Rows(std::vector(8, 1)).logits(),
                      {batch->grammar_bitmask()}, {.draft_token_ids = batch->draft_token_ids}));
  } catch (const std::invalid_argument& error) {
    require(false, error.what());
  }
}

// The requests have every way of being sampled from shards.
template <dp::Layout kLayout, bool kLockstep>
void sharded(const GroupPtr& group) {
  dp::ShardedRunner runner({.vocab_size = kVocabSize, .max_num_reqs = 6, .seed = 1}, group, kLayout,
                           kLockstep);
  const std::array<SamplingParams, 6> params = {
      testing::params_of_request(2),
      testing::params_of_request(7),
      SamplingParams{.top_p = 0.8,
                     .min_tokens = 1,
                     .stop_token_ids = {1},
                     .logprobs = 2,
                     .logprob_token_ids = {30},
                     .return_entropy = true},
      SamplingParams{.top_k = 9,
                     .logprobs = 2,
                     .logprobs_mode = LogprobsMode::processed_logprobs,
                     .typical_p = 0.5},
      SamplingParams{.temperature = 0, .logprobs = 1},
      SamplingParams{.logprobs = 1, .typical_p = 0.5}};
  const std::vector<ReqId> ids = {"a", "b", "c", "d", "e", "f"};
  for (std::size_t i = 0; i < ids.size(); ++i)
    runner.add_request(ids[i].value_or(""), TokenIds{1, 2}, params[i]);
  runner.score_prompt("b", {testing::Rows({1}).logits(), 20}, 0);
  const testing::Rows rows({1, 2, 3, 4, 5, 6});
  check(runner.step(ids, {rows.logits(), 20}));
  static_cast<void>(runner.output_token_ids("b"));
}

constexpr std::array kCalls = {gather_small,
                               gather_large,
                               gather_elsewhere,
                               scatter,
                               gather_requests<dp::OnError::raise>,
                               gather_requests<dp::OnError::fail>,
                               sharded<dp::Layout::replicated, false>,
                               sharded<dp::Layout::replicated, true>,
                               sharded<dp::Layout::vocab, false>,
                               sharded<dp::Layout::vocab, true>};

// What rank 1 sent rank 0 in each transfer of a call.
std::vector<Bytes> record(void (*call)(const GroupPtr&)) {
  std::vector<Bytes> sent;
  const auto tap = [&](int rank, dp::GroupOptions& options) {
    if (rank != 1) return;
    options.host = std::make_shared<dp::CallbackCollective>(
        1, 2, [&sent, real = options.host](const dp::Transfer& transfer) {
          sent.emplace_back(transfer.sends[0].begin(), transfer.sends[0].end());
          real->all_to_all(transfer);
        });
  };
  for (const std::string& error : testing::on_ranks(2, call, tap)) {
    require(error.empty(), error.c_str());
  }
  return sent;
}

void damage(Input& input, Bytes& bytes) {
  const auto at = bytes.begin() + input.below(1 << 16) % (std::ssize(bytes) + 1);
  const auto value = static_cast<std::byte>(input.bits<std::uint8_t>());
  const int kind = input.below(8);
  if (kind == 0 || at == bytes.end()) {
    bytes.insert(at, value);
  } else if (kind == 1) {
    bytes.erase(at);
  } else {
    *at = value;
  }
}

void replay(Input& input, std::size_t call) {
  static const auto recordings = [] {
    std::array<std::vector<Bytes>, kCalls.size()> all;
    std::transform(kCalls.begin(), kCalls.end(), all.begin(), record);
    return all;
  }();
  std::vector<Bytes> sent = recordings[call];
  while (!input.empty()) damage(input, sent[input.below(static_cast<int>(sent.size()))]);
  std::size_t next = 0;
  const auto peer = [&](const dp::Transfer& transfer) {
    const ByteSpan own = transfer.sends[0];
    if (next == sent.size() || own.size() != transfer.received_bytes[0]) {
      throw std::runtime_error("rank 1 has no such transfer");
    }
    Bytes& bytes = sent[next++];
    bytes.resize(transfer.received_bytes[1]);
    std::copy(bytes.begin(), bytes.end(), std::copy(own.begin(), own.end(), transfer.received));
  };
  kCalls[call](std::make_shared<dp::Group>(dp::GroupOptions{
      .host = std::make_shared<dp::CallbackCollective>(0, 2, peer), .max_message_bytes = 1 << 20}));
}

void open_saved(Input& input) {
  static const Bytes saved = to_bytes(output_of(1, false));
  Bytes bytes = saved;
  while (!input.empty()) damage(input, bytes);
  check(from_bytes(bytes));
}

}  // namespace
}  // namespace samedraw::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzz = samedraw::fuzz;
  // More damage than this only trips the first check.
  fuzz::Input input(data, std::min<std::size_t>(size, 80));
  const std::size_t call = input.below(fuzz::kCalls.size() + 1);
  try {
    if (call < fuzz::kCalls.size()) {
      fuzz::replay(input, call);
    } else {
      fuzz::open_saved(input);
    }
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a refusal
  } catch (const std::runtime_error&) {     // NOLINT(bugprone-empty-catch): a rank's failure
  }
  return 0;
}
