#include "samedraw/runner.h"

#include <cmath>
#include <mutex>

#include "runner/backend_for.h"
#include "runner/checks.h"
#include "runner/runner_state.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

RunnerConfig validated(RunnerConfig config) {
  config.validate();
  return config;
}

}  // namespace

Runner::State::State(RunnerConfig given)
    : config(validated(std::move(given))), backend(backend_for(config)) {}

Runner::Runner(RunnerConfig config) : state_(std::make_unique<State>(std::move(config))) {}
Runner::Runner(Runner&&) noexcept = default;
Runner& Runner::operator=(Runner&&) noexcept = default;
Runner::~Runner() = default;

void Runner::add_request(std::string_view req_id, std::span<const std::int32_t> prompt_token_ids,
                         const SamplingParams& params,
                         std::span<const std::int32_t> output_token_ids,
                         std::optional<std::uint32_t> position) {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.add(req_id, prompt_token_ids, params, output_token_ids, position);
}

void Runner::remove_request(std::string_view req_id) {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.remove(req_id);
}

void Runner::fail_request(std::string_view req_id, std::string_view message) {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.fail(req_id, message);
}

Output Runner::step(const std::vector<ReqId>& req_ids, const Logits& logits, const RunOptions& run,
                    const PrepareOptions& prepare) {
  const std::scoped_lock lock(state_->mutex);
  return state_->stepper.run(state_->stepper.prepare(req_ids, prepare, /*flat_top_n=*/true), logits,
                             run);
}

std::shared_ptr<const Batch> Runner::prepare(const std::vector<ReqId>& req_ids,
                                             const PrepareOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  return state_->stepper.prepare(req_ids, options, options.flat_top_n);
}

Output Runner::run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                   const RunOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  if (batch && batch->earlier_drafts)
    refuse("a batch from prepare_proposal goes to propose, not to run");
  return state_->stepper.run(batch, logits, options);
}

Output Runner::propose(const std::vector<ReqId>& req_ids, const Logits& draft_logits,
                       const ProposeOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  Proposer& proposer = state_->proposer;
  return proposer.run(proposer.prepare(req_ids, options.draft_token_ids.columns), draft_logits,
                      options);
}

std::shared_ptr<const Batch> Runner::prepare_proposal(const std::vector<ReqId>& req_ids,
                                                      int max_drafts) {
  const std::scoped_lock lock(state_->mutex);
  for (const ReqId& id : req_ids) {
    if (id && state_->requests.request(*id).has_processors())  // which a graph cannot run
      refuse("request '", *id, "' has logits processors, so its proposals cannot be prepared");
  }
  return state_->proposer.prepare(req_ids, max_drafts);
}

Output Runner::propose(const std::shared_ptr<const Batch>& batch, const Logits& draft_logits,
                       const ProposeOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  state_->proposer.forget_upload();  // A step may have taken the room that was made for the drafts.
  return state_->proposer.run(batch, draft_logits, options);
}

void Runner::append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                    const std::int32_t* counts) {
  const std::scoped_lock lock(state_->mutex);
  const std::vector<int> slots = state_->requests.slots_to_append(req_ids, token_ids, counts);
  if (slots.empty()) return;
  state_->stepper.forget_upload();  // These tokens take the room that a prepared step had made.
  state_->requests.append(slots, token_ids, counts);
}

void Runner::truncate(std::string_view req_id, int output_len) {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.truncate(state_->requests.slot_of(req_id), output_len);
}

void Runner::check_run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                       const RunOptions& options) const {
  const std::scoped_lock lock(state_->mutex);
  if (!batch) refuse("run needs a batch from prepare");
  state_->stepper.check_run(*batch, logits, options);
}

void Runner::check_append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                          const std::int32_t* counts) const {
  const std::scoped_lock lock(state_->mutex);
  state_->requests.slots_to_append(req_ids, token_ids, counts);
}

void Runner::score_prompt(std::string_view req_id, const Logits& logits, int start) {
  const std::scoped_lock lock(state_->mutex);
  StoredRequest& request = state_->requests.request(req_id);
  if (!request.wants_prompt_scores()) {
    refuse("request '", req_id, "' asks for neither prompt_logprobs nor prompt_logprob_token_ids");
  }
  check_logits(logits, config().vocab_size);
  const int prompt_length = request.slot().prompt_length;
  if (start < 0 || start + logits.rows > prompt_length) {
    refuse("a chunk of ", logits.rows, " rows at start ", start,
           " does not fit in the prompt of request '", req_id, "', which has ", prompt_length,
           " tokens");
  }
  state_->scratch.reserve({config().vocab_size, logits.rows});
  if (const auto job = request.prompt_job(logits, start)) state_->backend->run(*job);
}

std::vector<TracedStage> Runner::trace(std::string_view req_id, const Logits& logits,
                                       const IntMatrix& grammar_bitmask) {
  const std::scoped_lock lock(state_->mutex);
  Backend& backend = *state_->backend;
  const std::size_t vocab_size = config().vocab_size;
  const Buffer rows = backend.allocate(4 * vocab_size * kNumStages);
  // The row of a stage that does not apply stays NaN.
  backend.fill(rows.get(), ~0U, vocab_size * kNumStages);
  state_->stepper.run(state_->stepper.prepare({req_id}, {}, /*flat_top_n=*/true), logits,
                      {.grammar_bitmask = grammar_bitmask, .commit = false}, as<float>(rows));
  std::vector<TracedStage> stages;
  const auto add = [&](Stage stage) {
    std::vector<float> row(vocab_size);
    backend.download(row.data(), as<float>(rows) + static_cast<int>(stage) * vocab_size,
                     4 * vocab_size);
    if (!std::isnan(row[0])) stages.push_back({stage, std::move(row)});
  };
  for (int stage = 0; stage < kFirstFilter; ++stage) add(static_cast<Stage>(stage));
  const RequestTable& requests = state_->requests;
  const int slot = requests.slot_of(req_id);
  const Filters& filters = filters_at(requests.record(slot)->request.slot(), requests.state(slot));
  for (int i = 0; i < filters.count; ++i) add(filters.order[i]);
  return stages;
}

TokenIds Runner::output_token_ids(std::string_view req_id) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->requests.output_token_ids(state_->requests.slot_of(req_id));
}

void Runner::reserve() {
  const std::scoped_lock lock(state_->mutex);
  state_->scratch.pin_most();
}

void Runner::set_stream(void* stream) {
  const std::scoped_lock lock(state_->mutex);
  state_->backend->set_stream(stream);
}

std::unique_lock<std::recursive_mutex> Runner::hold_stream(void* stream) {
  std::unique_lock lock(state_->stream_holder);
  set_stream(stream);
  return lock;
}

std::uint64_t Runner::seed_of(std::string_view req_id) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->requests.request(req_id).slot().seed;
}

const RunnerConfig& Runner::config() const { return state_->config; }

int Runner::size() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->requests.size();
}

bool Runner::contains(std::string_view req_id) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->requests.contains(req_id);
}

std::size_t Runner::memory_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->requests.memory_bytes() + state_->stepper.memory_bytes() +
         state_->part_stepper.memory_bytes() + state_->proposer.memory_bytes();
}

std::size_t Runner::scratch_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->backend->scratch_bytes();
}

}  // namespace samedraw
