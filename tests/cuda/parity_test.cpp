// The kernels give the CPU's bits for every feature, in any order of threads. These also run under
// ThreadSanitizer. test_parity.py has the random batches.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "samedraw/stateless.h"
#include "sampling/jobs/slot.h"
#include "twins.h"

namespace samedraw::cuda {
namespace {

using Mode = LogprobsMode;

std::vector<SamplingParams> every_feature() {
  const auto lower_last = [](IdSpan, IdSpan output, std::span<float> row) {
    row[output.empty() ? 0 : output.back()] -= 2;
  };
  return {
      {.temperature = 0, .logprobs = 2},
      {.logprobs = 0, .return_entropy = true},
      {.temperature = 0.7,
       .top_k = 50,
       .top_p = 0.9,
       .repetition_penalty = 1.2,
       .frequency_penalty = 0.3,
       .presence_penalty = 0.1,
       .logprobs = 5},
      {.temperature = 20,
       .top_p = 0.5,
       .logprobs = 1,
       .logprobs_mode = Mode::processed_logprobs,
       .return_sampling_mask = true},
      {.min_p = 0.05,
       .logit_bias = {{1, 3.0}, {130, -kInfinity}},
       .bad_words_token_ids = {{2}, {1, 3}},
       .min_tokens = 9,
       .logprob_token_ids = {1, 130},
       .logprobs_mode = Mode::tempered_logprobs},
      {.allowed_token_ids = TokenIds{0, 1, 2, 200},
       .logprobs = 7,
       .logprobs_mode = Mode::processed_logits,
       .repetition_detection = RepetitionDetection{1, 2, 3}},
      {.repetition_penalty = 2,
       .penalty_last_n = 3,
       .no_repeat_ngram_size = 3,
       .dry_multiplier = 0.8,
       .dry_allowed_length = 1},
      {.top_k = 3000, .logprobs = -1, .logprobs_mode = Mode::raw_logits},
      {.return_sampling_mask = true, .max_kept_tokens = 9, .typical_p = 0.5, .dynatemp_range = 0.5},
      {.top_n_sigma = 2,
       .epsilon_cutoff = 1e-6,
       .eta_cutoff = 1e-4,
       .xtc_probability = 1,
       .xtc_threshold = 1e-4},
      {.top_p = 0.95, .thinking_token_budget = 9, .top_p_decay = 0.9, .top_p_reset_id = 1},
      {.temperature = 0,
       .repetition_detection = RepetitionDetection{1, 2, 2, true},
       .thinking_params = ThinkingParams{.temperature = 0.7, .top_k = 3}},
      {.max_tokens = 3,
       .begin_suppress_tokens = {0, 1, 2},
       .forced_eos_token_id = 130,
       .exponential_decay_length_penalty = LengthPenalty{0, 1.5}},
      {.logprobs = 1, .trace_decode_token_ids = {3}, .logits_processors = {lower_last}},
  };
}

class Parity : public harness::OrderedTest {
 protected:
  void add_every_feature(Twins& twins) {
    for (const SamplingParams& params : every_feature()) {
      twins.add(names_.emplace_back(std::to_string(names_.size())), params);
    }
    ids.assign(names_.begin(), names_.end());
    ids.insert(ids.begin() + 2, std::nullopt);
  }

  [[nodiscard]] int rows() const { return static_cast<int>(ids.size()); }

  std::vector<ReqId> ids;

 private:
  std::vector<std::string> names_;
};
INSTANTIATE_TEST_SUITE_P(Cuda, Parity, harness::all_orders(), harness::order_name);

TEST_P(Parity, EveryFeatureGivesTheCpusBits) {
  constexpr int kVocab = 4099;
  Twins twins(kVocab);
  add_every_feature(twins);
  const std::vector<std::int32_t> grammar(words_for(kVocab), 0x7f3fff77);
  for (int step = 0; step < 4; ++step) {
    // Many rows are read by their own blocks, and few by a launch of their own.
    const IntMatrix bitmask{grammar.data(), rows(), words_for(kVocab), 0};
    const Lists lists = twins.step(ids, TestLogits(rows(), kVocab, step).view(),
                                   {.grammar_bitmask = step == 1 ? bitmask : IntMatrix{}});
    EXPECT_THAT(lists.sampled_token_ids[2], testing::SizeIs(1));
    twins.step({ids[step], ids[step + 4], ids[step + 8]}, TestLogits(3, kVocab, step).view(),
               {.commit = false});
  }
}

TEST_P(Parity, DraftsAppendsAndRollbacksGiveTheCpusBits) {
  constexpr int kVocab = 300;
  Twins twins(kVocab);
  add_every_feature(twins);
  // With one row for every position, a request's own next token is a draft that it accepts.
  const TestLogits one(1, kVocab, 0);
  const auto repeated = [&](int count) {
    return Logits{one.view().data, DType::bfloat16, count, 0};
  };
  const Output next = twins.cpu.step(ids, repeated(rows()), {.commit = false});
  std::vector<std::int32_t> drafts(2 * ids.size(), 1);
  for (std::size_t i = 0; i < ids.size(); ++i) drafts[2 * i] = next.outcomes().token_ids[i];
  std::vector<int> counts(ids.size(), 2);
  counts[2] = 0;
  const IntMatrix matrix{drafts.data(), rows(), 2, 2};
  for (const bool commit : {false, true}) {
    const Lists lists =
        twins.step(ids, repeated(3 * rows() - 2), {.draft_token_ids = matrix, .commit = commit},
                   {.num_drafts = counts});
    EXPECT_THAT(lists.sampled_token_ids, testing::Each(testing::SizeIs(testing::Ge(2))));
  }
  twins.both([&](Runner& runner) { runner.append(ids, matrix); });
  twins.step(ids, repeated(rows()));
  for (const ReqId& id : ids) {
    if (id) twins.both([&](Runner& runner) { runner.truncate(*id, 1); });
  }
  twins.step(ids, repeated(rows()));
}

TEST_P(Parity, RepetitiveHistoriesGiveTheCpusBits) {
  constexpr int kVocab = 64;
  std::mt19937 random(3);
  TokenIds prompt(4998);
  for (std::size_t i = 0; i < prompt.size(); ++i) prompt[i] = i % 3 == 0 ? random() % 9 : 1;
  Twins twins(kVocab);
  twins.add("dry", {.logprobs = -1, .logprobs_mode = Mode::processed_logits, .dry_multiplier = 1},
            prompt);
  twins.add("ngram", {.return_sampling_mask = true, .no_repeat_ngram_size = 3}, prompt);
  for (int step = 0; step < 2; ++step)
    twins.step({"dry", "ngram"}, TestLogits(2, kVocab, 1).view());
}

TEST_P(Parity, ScoresAndTracesGiveTheCpusBits) {
  constexpr int kVocab = 1031;
  Twins twins(kVocab);
  twins.add("a", {.top_k = 9, .repetition_penalty = 1.5, .prompt_logprobs = 3});
  twins.both([](Runner& runner) {
    const TestLogits logits(9, kVocab, 0);
    runner.score_prompt("a", logits.view(), 0);
    cudaDeviceSynchronize();  // before the logits go
  });
  const TestLogits logits(3, kVocab, 0);
  const Logits row{logits.view().data, DType::bfloat16, 1, kVocab};
  EXPECT_THAT(twins.step({"a"}, row).prompt_logprobs.at("a"), testing::SizeIs(9));

  const std::vector<TracedStage> expected = twins.cpu.trace("a", row);
  const std::vector<TracedStage> got = twins.gpu.trace("a", row);
  ASSERT_EQ(expected.size(), got.size());
  for (std::size_t i = 0; i < got.size(); ++i) EXPECT_EQ(expected[i].logits, got[i].logits);

  const TokenIds kept = {1, 2, 900, 7, 3, 4};
  const std::vector<std::int64_t> offsets = {0, 3, 4, 6};
  const auto scored = [&](Device device) {
    ScoreOptions options;
    options.top_n = 2;
    options.kept_token_ids = kept;
    options.kept_offsets = offsets;
    const Scores scores = score(Twins::configure(kVocab, device), std::array{logits.view()},
                                TokenIds{2, -100, 4}, options);
    return words_of(*scores.backend, scores.buffer, scores.shape.bytes());
  };
  EXPECT_EQ(scored({}), scored(kGpu));
}

using LongRows = harness::HarnessTest;

TEST_F(LongRows, ARowPast2To31ElementsIsRead) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 31) + 8;
  constexpr std::size_t kBytes = 2 * (kStride + 100);
  void* zeros = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(MAP_FAILED, zeros);
  static_cast<std::uint16_t*>(zeros)[kStride + 77] = 0x3f80;
  Twins twins(100);
  twins.add("a", {.temperature = 0});
  EXPECT_EQ(TokenIds{77},
            twins.step({{}, "a"}, {zeros, DType::bfloat16, 2, kStride}).sampled_token_ids[0]);
  munmap(zeros, kBytes);
}

// The second is too long for its tile maxima to stay in shared memory.
TEST_F(LongRows, GiveTheCpusBits) {
  harness::settings().order = harness::Order::kShuffled;
  for (const int vocab_size : {128256, 330001}) {
    Twins twins(vocab_size);
    const std::vector<SamplingParams> params = every_feature();
    for (const int i : {1, 2, 3, 8}) twins.add(std::to_string(i), params[i]);
    for (int step = 0; step < 2; ++step)
      twins.step({"1", "2", "3", "8"}, TestLogits(4, vocab_size, 3 - step).view());
  }
}

}  // namespace
}  // namespace samedraw::cuda
