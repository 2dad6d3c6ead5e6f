#include "samedraw/dp/sharded_runner.h"

#include <numeric>

#include "dp/prompt_scores.h"
#include "dp/replica_stepper.h"
#include "dp/request_wire.h"
#include "dp/sharded_start.h"
#include "dp/sharded_step.h"
#include "runner/request_seed.h"
#include "samedraw/seeds.h"

namespace samedraw::dp {
namespace {

std::string quoted(std::string_view id) { return concat("'", id, "'"); }

std::string counted(std::span<const std::int32_t> ids) {
  return concat(ids.size(), " ids with digest ", digest(std::as_bytes(ids)));
}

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
  using Check = std::function<void(Round&)>;

  State(RunnerConfig given, std::shared_ptr<Group> ranks, Layout how, bool in_lockstep)
      : config(std::move(given)),
        group(std::move(ranks)),
        layout(how),
        lockstep(in_lockstep),
        owners(group->size()),
        runner(start_runner(*group, config, layout, lockstep, shared)) {
    config.seed = runner.config().seed;
    if (has_replicas(layout, lockstep)) replicas.emplace(*group, layout, lockstep, owners, runner);
    if (lockstep) group->allow_unchecked_sizes();
    note(std::to_string(shared.number));
  }

  void note(std::string_view text) {
    const std::size_t size = text.size();
    calls =
        hash_of(std::as_bytes(std::span(text)), hash_of(std::as_bytes(std::span(&size, 1)), calls));
  }

  void check_in_step() const {
    group->check_in_touch();
    if (!out_of_step) return;
    throw std::runtime_error(
        "an earlier call failed when some ranks may have committed its tokens. Make a new "
        "ShardedRunner, and add the requests with the output that you have");
  }

  // The first round of a call. `check` must not change a request, unless the caller undoes that
  // when the round fails.
  std::vector<Payload> begin_round(std::string_view call, const Check& check) const {
    return group->exchange(call, [&](Round& round) {
      check_in_step();
      round.agree("which ShardedRunner is called", "number " + std::to_string(shared.number));
      if (lockstep)
        round.agree("the calls so far, since the ranks have drifted apart", std::to_string(calls));
      check(round);
    });
  }

  // The same, but in lockstep what the ranks must agree on only goes into the digest of the calls.
  // A call that is refused leaves its name there.
  std::vector<Payload> begin(std::string_view call, const Check& check) {
    if (!lockstep) return begin_round(call, check);
    check_in_step();
    note(call);
    Round round(group->size());
    check(round);
    for (const AgreedValue& term : round.terms()) note(term.value);
    return {};
  }

  [[nodiscard]] bool keeps(int owner) const { return replicas || owner == group->rank(); }

  // Agrees on a call about one request, which the ranks that keep it then do.
  void on_keepers(std::string_view call, std::string_view req_id, const Check& check,
                  const std::function<void(std::span<const Payload>)>& work) {
    int owner = 0;
    const std::vector<Payload> payloads = begin(call, [&](Round& round) {
      owner = owners.of(req_id);
      round.agree("req_id", quoted(req_id));
      check(round);
    });
    const auto finish = [&](Round& /*round*/) {
      if (keeps(owner)) work(payloads);
    };
    lockstep ? static_cast<void>(begin("the end of a call", finish))
             : static_cast<void>(group->exchange("the end of a call", finish));
  }

  // Agrees on a call about one request, and brings its whole rows to its owner if there are
  // `logits`. The owner alone does `work`, and every rank gets what that gave, or its error.
  Payload on_owner(std::string_view call, std::string_view req_id, const RankLogits* logits,
                   int start, const std::function<Payload(const Logits&)>& work) const {
    int owner = 0;
    std::optional<VocabExchange> exchange;
    begin_round(call, [&](Round& round) {
      owner = owners.of(req_id);
      round.agree("req_id", quoted(req_id));
      round.agree("start", start);
      if (logits == nullptr || layout != Layout::vocab) return;
      check_range("the number of rows of logits", logits->rows, 0, config.max_model_len);
      round.agree("the number of rows of logits", logits->rows);
      check_slice(*group, round, *logits, config.vocab_size);
      std::vector<RowNumbers> rows_of(group->size());
      RowNumbers& rows = rows_of[owner] = RowNumbers(logits->rows);
      std::iota(rows.begin(), rows.end(), 0);
      exchange.emplace(*group, *logits, config.vocab_size, rows_of);
    });
    if (exchange) exchange->run();
    const RankLogits given = logits == nullptr ? RankLogits{} : *logits;
    std::vector<Payload> payloads = group->exchange("the end of a call", [&](Round& round) {
      if (owner == group->rank())
        round.send_to_all(work(exchange ? exchange->logits() : static_cast<const Logits&>(given)));
    });
    return std::move(payloads[owner]);
  }

  std::shared_ptr<const ShardedBatch> prepare(const std::vector<ReqId>& req_ids,
                                              const PrepareOptions& options, bool for_step) {
    if (options.out != nullptr && !lockstep)
      refuse(
          "prepare's out is for captured steps, and a sharded step cannot be captured without "
          "lockstep");
    if (replicas) return replicas->prepare(req_ids, options, for_step);
    return std::make_shared<OwnersBatch>(*group, layout, owners, runner, req_ids, options);
  }

  template <class Kind>
  static const Kind& as_prepared_here(const std::shared_ptr<const ShardedBatch>& batch) {
    if (!batch) refuse("run needs a batch from prepare");
    const auto* own = dynamic_cast<const Kind*>(batch.get());
    if (own == nullptr) refuse("this batch was prepared by another runner");
    return *own;
  }

  // `get_batch` is called within the round that checks the step.
  Output step(std::string_view call,
              const std::function<std::shared_ptr<const ShardedBatch>()>& get_batch,
              const RankLogits& logits, const RunOptions& options) {
    std::shared_ptr<const ShardedBatch> batch;
    std::unique_ptr<ShardedStep> by_owners;
    begin(call, [&](Round& round) {
      if (options.batch_processor) refuse("a sharded step cannot take a batch_processor");
      batch = get_batch();
      if (replicas)
        return replicas->check_run(round, as_prepared_here<ReplicaBatch>(batch), logits, options);
      by_owners = std::make_unique<ShardedStep>(
          *group, round, runner, as_prepared_here<OwnersBatch>(batch), logits, options);
    });
    out_of_step = options.commit;
    Output output =
        replicas ? replicas->run(as_prepared_here<ReplicaBatch>(batch), logits, options, calls)
                 : delivered(by_owners->finish(), options.out);
    out_of_step = false;
    return output;
  }

  // Moves an output to where a single runner would have written it.
  Output delivered(Output output, Output* given) const {
    const std::size_t bytes = output.manifest->bytes();
    if (given != nullptr && given->manifest && given->manifest->bytes() == bytes) {
      output.move_to(given->buffer);
    } else if (config.allocate_output) {
      output.move_to(config.allocate_output(bytes));
    }
    if (given != nullptr) *given = output;
    return output;
  }

  RunnerConfig config;
  std::shared_ptr<Group> group;
  Layout layout;
  bool lockstep;
  Owners owners;
  SharedStart shared;
  std::uint64_t arrivals = 0;
  Runner runner;
  std::optional<ReplicaStepper> replicas;
  std::uint64_t calls = 0;  // a digest of those that had no round
  bool out_of_step = false;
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
  const int owner = state_->owners.next();
  // Where the caller gives no seed, the ranks derive the same new one.
  SamplingParams seeded = params;
  const std::uint64_t seed = given_seed(config(), params, req_id)
                                 .value_or(derive_seed(state_->shared.entropy, state_->arrivals));
  seeded.seed = seed;
  bool added = false;
  try {
    state_->begin("add_request", [&](Round& round) {
      check_new(req_id, contains(req_id), size(), config());
      params.validate();
      Writer written;
      write_params(written, params);
      round.agree("req_id", quoted(req_id));
      round.agree("prompt_token_ids", counted(prompt_token_ids));
      round.agree("params", "digest " + digest(written.bytes()));
      round.agree("output_token_ids", counted(output_token_ids));
      round.agree("position", position ? std::to_string(*position) : "none");
      if (!state_->keeps(owner)) return;
      state_->runner.add_request(req_id, prompt_token_ids, seeded, output_token_ids, position);
      added = true;
    });
  } catch (...) {
    if (added) state_->runner.remove_request(req_id);
    throw;
  }
  state_->owners.add(req_id, owner, seed);
  ++state_->arrivals;
}

void ShardedRunner::remove_request(std::string_view req_id) {
  bool own = false;
  state_->begin("remove_request", [&](Round& round) {
    own = state_->keeps(owner(req_id));
    round.agree("req_id", quoted(req_id));
  });
  if (own) state_->runner.remove_request(req_id);
  state_->owners.remove(req_id);
}

void ShardedRunner::fail_request(std::string_view req_id, std::string_view message) {
  const auto offer = [&](Round& round) {
    if (owner(req_id) != state_->group->rank()) return;
    Writer writer;
    writer.text(message);
    round.send_to_all({std::move(writer).bytes()});
  };
  state_->on_keepers("fail_request", req_id, offer, [&](std::span<const Payload> offers) {
    if (!offers.empty())
      message = Reader(offers[owner(req_id)].host, "the owner's message").text("its length");
    state_->runner.fail_request(req_id, message);
  });
}

Output ShardedRunner::step(const std::vector<ReqId>& req_ids, const RankLogits& logits,
                           const RunOptions& run, const PrepareOptions& prepare) {
  return state_->step("step", [&] { return state_->prepare(req_ids, prepare, true); }, logits, run);
}

std::shared_ptr<const ShardedBatch> ShardedRunner::prepare(const std::vector<ReqId>& req_ids,
                                                           const PrepareOptions& options) {
  std::shared_ptr<const ShardedBatch> batch;
  state_->begin("prepare", [&](Round& round) {
    batch = state_->prepare(req_ids, options, false);
    batch->agree(round);
  });
  if (state_->replicas)
    state_->replicas->stage(State::as_prepared_here<ReplicaBatch>(batch), state_->calls);
  return batch;
}

Output ShardedRunner::run(const std::shared_ptr<const ShardedBatch>& batch,
                          const RankLogits& logits, const RunOptions& options) {
  return state_->step("run", [&] { return batch; }, logits, options);
}

void ShardedRunner::append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                           const std::int32_t* counts) {
  std::vector<ReqId> own = req_ids;
  state_->begin("append", [&](Round& round) {
    round.agree("req_ids", describe(req_ids));
    for (ReqId& id : own) {
      if (id && !state_->keeps(owner(*id))) id.reset();
    }
    state_->runner.check_append(own, token_ids, counts);
    if (!state_->replicas) return;
    round.agree("the width of token_ids", token_ids.columns);
    if (state_->group->backend()->on_host())
      round.agree("token_ids", digest_of_appended(req_ids, token_ids, counts));
  });
  state_->out_of_step = true;
  state_->runner.append(own, token_ids, counts);
  state_->out_of_step = false;
}

void ShardedRunner::truncate(std::string_view req_id, int output_len) {
  state_->on_keepers(
      "truncate", req_id, [&](Round& round) { round.agree("output_len", output_len); },
      [&](std::span<const Payload> /*offers*/) { state_->runner.truncate(req_id, output_len); });
}

void ShardedRunner::score_prompt(std::string_view req_id, const RankLogits& logits, int start) {
  Runner& runner = state_->runner;
  const Payload scores =
      state_->on_owner("score_prompt", req_id, &logits, start, [&](const Logits& rows) {
        runner.score_prompt(req_id, rows, start);
        if (!state_->replicas) return Payload{};
        return pack_prompt_scores(runner, *state_->group->backend(), req_id, start, rows.rows);
      });
  if (!state_->replicas || owner(req_id) == state_->group->rank()) return;
  state_->out_of_step = true;
  unpack_prompt_scores(runner, req_id, start, scores);
  state_->out_of_step = false;
}

std::vector<TracedStage> ShardedRunner::trace(std::string_view req_id, const RankLogits& logits,
                                              const IntMatrix& grammar_bitmask) {
  const Bytes bytes = state_
                          ->on_owner("trace", req_id, &logits, 0,
                                     [&](const Logits& row) {
                                       Writer answer;
                                       for (const TracedStage& traced :
                                            state_->runner.trace(req_id, row, grammar_bitmask)) {
                                         answer.number(static_cast<std::uint64_t>(traced.stage));
                                         answer.array<float>(traced.logits);
                                       }
                                       return Payload{std::move(answer).bytes()};
                                     })
                          .host;
  std::vector<TracedStage> stages;
  for (Reader reader(bytes, "the owner's trace"); !reader.rest().empty();) {
    stages.push_back({static_cast<Stage>(reader.number("a stage", 0, kNumStages - 1)),
                      reader.array<float>("the length of a row")});
  }
  return stages;
}

TokenIds ShardedRunner::output_token_ids(std::string_view req_id) {
  if (lockstep()) return state_->runner.output_token_ids(req_id);
  const Payload answer =
      state_->on_owner("output_token_ids", req_id, nullptr, 0, [&](const Logits& /*none*/) {
        Writer writer;
        writer.array<std::int32_t>(state_->runner.output_token_ids(req_id));
        return Payload{std::move(writer).bytes()};
      });
  return Reader(answer.host, "the owner's output").array<std::int32_t>("its length");
}

void ShardedRunner::note_refused_call() { state_->note("a refused call"); }

void ShardedRunner::reserve() {
  state_->begin("reserve", [&](Round& /*round*/) { state_->runner.reserve(); });
}

void ShardedRunner::set_stream(void* stream) {
  state_->runner.set_stream(stream);
  state_->group->set_stream(stream);
}

int ShardedRunner::owner(std::string_view req_id) const { return state_->owners.of(req_id); }
std::uint64_t ShardedRunner::seed_of(std::string_view req_id) const {
  return state_->owners.seed_of(req_id);
}
Layout ShardedRunner::layout() const { return state_->layout; }
bool ShardedRunner::lockstep() const { return state_->lockstep; }
const RunnerConfig& ShardedRunner::config() const { return state_->config; }
int ShardedRunner::size() const { return state_->owners.size(); }
bool ShardedRunner::contains(std::string_view req_id) const {
  return state_->owners.contains(req_id);
}
std::size_t ShardedRunner::memory_bytes() const {
  return state_->runner.memory_bytes() + (state_->replicas ? state_->replicas->memory_bytes() : 0);
}
std::size_t ShardedRunner::scratch_bytes() const { return state_->runner.scratch_bytes(); }

}  // namespace samedraw::dp
