#include "samedraw/dp/sharded_runner.h"

#include <numeric>

#include "dp/group/channel.h"
#include "dp/sharded/call_agreement.h"
#include "dp/sharded/prompt_scores.h"
#include "dp/sharded/sharded_start.h"
#include "dp/sharded/sharded_stepper.h"
#include "runner/requests/request_seed.h"
#include "samedraw/seeds.h"

namespace samedraw::dp {
namespace {

std::string quoted(std::string_view id) { return concat("'", id, "'"); }

std::string digest_of_appended(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                               const std::int32_t* counts) {
  Writer written;
  for (std::int64_t i = 0; i < std::ssize(req_ids); ++i) {
    if (!req_ids[i]) continue;
    const std::size_t count = counts == nullptr ? token_ids.columns : counts[i];
    written.array<std::int32_t>({token_ids.row(i), count});
  }
  return "digest " + digest(written.bytes());
}

}  // namespace

struct ShardedRunner::State {
  State(RunnerConfig config, std::shared_ptr<Group> ranks, Layout how, bool in_lockstep)
      : group(std::move(ranks)),
        layout(how),
        lockstep(in_lockstep),
        runner(start_runner(*group, std::move(config), layout, lockstep, shared)) {}

  // `CallAgreement::agree` for a call about one request, which must be there.
  std::vector<Payload> agree_on(std::string_view call, std::string_view req_id,
                                const CallAgreement::Check& check) {
    return calls.agree(call, [&](Round& round) {
      if (!owners.contains(req_id)) refuse_unknown(req_id);
      round.agree("req_id", quoted(req_id));
      if (check) check(round);
    });
  }

  // Every rank does `work`. If it throws on one rank, it throws on all, except in lockstep.
  void on_all(const std::function<void()>& work) {
    calls.agree("the end of a call", [&](Round& /*round*/) { work(); });
  }

  // Agrees on a call about one request, and brings its whole rows to its owner. The owner alone
  // does `work` on them, and every rank gets what that returned or threw.
  Payload on_owner(std::string_view call, std::string_view req_id, const RankLogits& logits,
                   int start, const std::function<Payload(const Logits&)>& work) const {
    int owner = 0;
    std::optional<VocabExchange> exchange;
    calls.agree_in_round(call, [&](Round& round) {
      owner = owners.of(req_id);
      round.agree("req_id", quoted(req_id));
      round.agree("start", start);
      if (layout != Layout::vocab) return;
      check_range("the number of rows of logits", logits.rows, 0, runner.config().max_model_len);
      round.agree("the number of rows of logits", logits.rows);
      check_slice(*group, round, logits, runner.config().vocab_size);
      std::vector<RowNumbers> rows_of(group->size());
      RowNumbers& rows = rows_of[owner] = RowNumbers(logits.rows);
      std::iota(rows.begin(), rows.end(), 0);
      exchange.emplace(*group, logits, runner.config().vocab_size, rows_of);
    });
    if (exchange) exchange->run();
    const auto finish = [&](Round& round) {
      if (owner == group->rank()) round.send_to_all(work(exchange ? exchange->logits() : logits));
    };
    return std::move(group->channel().exchange("the end of a call", finish)[owner]);
  }

  // `get_batch` is called within the round that checks the step.
  Output step(std::string_view call,
              const std::function<std::shared_ptr<const ShardedBatch>()>& get_batch,
              const RankLogits& logits, const RunOptions& options) {
    std::shared_ptr<const ShardedBatch> batch;
    calls.agree(call, [&](Round& round) {
      batch = get_batch();
      if (!batch) refuse("run needs a batch from prepare");
      stepper.check_run(round, *batch, logits, options);
    });
    Output output;
    const auto run = [&] { output = stepper.run(*batch, logits, options, calls.digest()); };
    options.commit ? calls.commit(run) : run();
    return output;
  }

  std::shared_ptr<Group> group;
  Layout layout;
  bool lockstep;
  SharedStart shared;
  std::uint64_t num_added = 0;
  Runner runner;
  Owners owners{group->size()};
  CallAgreement calls{*group, lockstep, shared.number};
  ShardedStepper stepper{*group, layout, lockstep, owners, runner};
};

ShardedRunner::ShardedRunner(RunnerConfig config, std::shared_ptr<Group> group, Layout layout,
                             bool lockstep) {
  if (!group) refuse("a sharded runner needs a group");
  state_ = std::make_unique<State>(std::move(config), std::move(group), layout, lockstep);
}

ShardedRunner::ShardedRunner(ShardedRunner&&) noexcept = default;
ShardedRunner& ShardedRunner::operator=(ShardedRunner&&) noexcept = default;
ShardedRunner::~ShardedRunner() = default;

void ShardedRunner::add_request(std::string_view req_id,
                                std::span<const std::int32_t> prompt_token_ids,
                                const SamplingParams& params,
                                std::span<const std::int32_t> output_token_ids,
                                std::optional<std::uint32_t> position) {
  // Where the caller gives no seed, the ranks derive the same new one.
  SamplingParams seeded = params;
  if (!given_seed(config(), params, req_id))
    seeded.seed = derive_seed(state_->shared.entropy, state_->num_added);
  // The request is added inside the round, so that all ranks hear if one has no memory for it.
  bool added = false;
  try {
    state_->calls.agree("add_request", [&](Round& round) {
      check_new(req_id, contains(req_id), size(), config());
      round.agree("req_id", quoted(req_id));
      round.agree("prompt_token_ids", describe_array(prompt_token_ids));
      round.agree("params", "digest " + digest(encode(params)));
      round.agree("output_token_ids", describe_array(output_token_ids));
      round.agree("position", position);
      state_->runner.add_request(req_id, prompt_token_ids, seeded, output_token_ids, position);
      added = true;
    });
  } catch (...) {
    if (added) state_->runner.remove_request(req_id);
    throw;
  }
  state_->owners.add(req_id);
  ++state_->num_added;
}

void ShardedRunner::remove_request(std::string_view req_id) {
  state_->agree_on("remove_request", req_id, {});
  state_->runner.remove_request(req_id);
  state_->owners.remove(req_id);
}

void ShardedRunner::fail_request(std::string_view req_id, std::string_view message) {
  const auto offer = [&](Round& round) {
    if (owner(req_id) == state_->group->rank()) round.send_to_all({encode(message)});
  };
  const std::vector<Payload> offers = state_->agree_on("fail_request", req_id, offer);
  state_->on_all([&] {
    if (state_->lockstep) return state_->runner.fail_request(req_id, message);
    state_->runner.fail_request(
        req_id, decode<std::string>(offers[owner(req_id)].host, "the owner's message"));
  });
}

Output ShardedRunner::step(const std::vector<ReqId>& req_ids, const RankLogits& logits,
                           const RunOptions& run, const PrepareOptions& prepare) {
  return state_->step(
      "step", [&] { return state_->stepper.prepare(req_ids, prepare, /*for_step=*/true); }, logits,
      run);
}

std::shared_ptr<const ShardedBatch> ShardedRunner::prepare(const std::vector<ReqId>& req_ids,
                                                           const PrepareOptions& options) {
  std::shared_ptr<const ShardedBatch> batch;
  state_->calls.agree("prepare", [&](Round& round) {
    batch = state_->stepper.prepare(req_ids, options, /*for_step=*/false);
    batch->agree(round);
  });
  state_->stepper.upload_for_replay(*batch, state_->calls.digest());
  return batch;
}

Output ShardedRunner::run(const std::shared_ptr<const ShardedBatch>& batch,
                          const RankLogits& logits, const RunOptions& options) {
  return state_->step("run", [&] { return batch; }, logits, options);
}

void ShardedRunner::append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                           const std::int32_t* counts) {
  state_->calls.agree("append", [&](Round& round) {
    round.agree("req_ids", describe(req_ids));
    state_->runner.check_append(req_ids, token_ids, counts);
    round.agree("the width of token_ids", token_ids.columns);
    if (state_->group->backend()->on_host())
      round.agree("token_ids", digest_of_appended(req_ids, token_ids, counts));
  });
  state_->calls.commit([&] { state_->runner.append(req_ids, token_ids, counts); });
}

void ShardedRunner::truncate(std::string_view req_id, int output_len) {
  state_->agree_on("truncate", req_id,
                   [&](Round& round) { round.agree("output_len", output_len); });
  state_->on_all([&] { state_->runner.truncate(req_id, output_len); });
}

void ShardedRunner::score_prompt(std::string_view req_id, const RankLogits& logits, int start) {
  Runner& runner = state_->runner;
  const Payload scores =
      state_->on_owner("score_prompt", req_id, logits, start, [&](const Logits& rows) {
        runner.score_prompt(req_id, rows, start);
        return pack_prompt_scores(runner, *state_->group->backend(), req_id, start, rows.rows);
      });
  if (owner(req_id) == state_->group->rank()) return;
  state_->calls.commit([&] { unpack_prompt_scores(runner, req_id, start, scores); });
}

std::vector<TracedStage> ShardedRunner::trace(std::string_view req_id, const RankLogits& logits,
                                              const IntMatrix& grammar_bitmask) {
  const Payload traces = state_->on_owner("trace", req_id, logits, 0, [&](const Logits& row) {
    return Payload{encode(state_->runner.trace(req_id, row, grammar_bitmask))};
  });
  auto stages = decode<std::vector<TracedStage>>(traces.host, "the owner's trace");
  for (const TracedStage& traced : stages) {
    if (static_cast<int>(traced.stage) >= kNumStages)
      refuse<CorruptDataError>("the owner's trace is damaged: it has an unknown stage");
  }
  return stages;
}

TokenIds ShardedRunner::output_token_ids(std::string_view req_id) const {
  return state_->runner.output_token_ids(req_id);
}

void ShardedRunner::note_refused_call() { state_->calls.add_to_digest("a refused call"); }

void ShardedRunner::reserve() {
  state_->calls.agree("reserve", [&](Round& /*round*/) { state_->runner.reserve(); });
}

void ShardedRunner::set_stream(void* stream) {
  state_->runner.set_stream(stream);
  state_->group->set_stream(stream);
}

int ShardedRunner::owner(std::string_view req_id) const { return state_->owners.of(req_id); }
std::uint64_t ShardedRunner::seed_of(std::string_view req_id) const {
  return state_->runner.seed_of(req_id);
}
Layout ShardedRunner::layout() const { return state_->layout; }
bool ShardedRunner::lockstep() const { return state_->lockstep; }
const RunnerConfig& ShardedRunner::config() const { return state_->runner.config(); }
int ShardedRunner::size() const { return state_->owners.size(); }
bool ShardedRunner::contains(std::string_view req_id) const {
  return state_->owners.contains(req_id);
}
std::size_t ShardedRunner::memory_bytes() const {
  return state_->runner.memory_bytes() + state_->stepper.memory_bytes();
}
std::size_t ShardedRunner::scratch_bytes() const { return state_->runner.scratch_bytes(); }

}  // namespace samedraw::dp
