#include "samedraw/runner.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "runner/backend_for.h"
#include "runner/checks.h"
#include "runner/runner_state.h"
#include "samedraw/limits.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

RunnerConfig validated(RunnerConfig config) {
  config.validate();
  return config;
}

// Where the host can read the tokens, bad ones are refused. On a GPU they fail their request.
void check_appended(const std::vector<int>& slots, const IntMatrix& token_ids,
                    const std::int32_t* counts, int vocab_size) {
  for (std::int64_t i = 0; i < token_ids.rows; ++i) {
    if (slots[i] < 0) continue;
    const std::int64_t count = counts == nullptr ? token_ids.columns : counts[i];
    check_range("each of counts", count, 0, token_ids.columns);
    check_token_ids("token_ids", {token_ids.row(i), static_cast<std::size_t>(count)}, vocab_size);
  }
}

}  // namespace

Runner::State::State(RunnerConfig given)
    : config(validated(std::move(given))), backend(backend_for(config)) {}

std::vector<int> Runner::State::slots_to_append(const std::vector<ReqId>& req_ids,
                                                const IntMatrix& token_ids,
                                                const std::int32_t* counts) {
  std::vector<int> slots = requests.slots_of(req_ids);
  if (token_ids.rows != std::ssize(slots))
    refuse("token_ids has ", token_ids.rows, " rows, but req_ids has ", slots.size());
  check_range<LimitError>("the width of token_ids", token_ids.columns, 0, kMaxModelLen);
  if (backend->on_host()) check_appended(slots, token_ids, counts, config.vocab_size);
  return slots;
}

Buffer Runner::State::allocate_bins() const {
  return backend->allocate(sizeof(std::uint32_t) * (config.vocab_size + 1));
}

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
  return state_->stepper.run(state_->stepper.prepare(req_ids, prepare, true), logits, run);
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
  RequestTable& requests = state_->requests;
  for (const ReqId& id : req_ids) {  // A graph that replays this batch could not run them.
    if (id && requests.record(requests.slot_of(*id))->request.has_processors())
      refuse("request '", *id, "' has logits processors, so its proposals cannot be prepared");
  }
  return state_->proposer.prepare(req_ids, max_drafts);
}

Output Runner::propose(const std::shared_ptr<const Batch>& batch, const Logits& draft_logits,
                       const ProposeOptions& options) {
  const std::scoped_lock lock(state_->mutex);
  state_->proposer.unstage();  // A step may have taken the room that was made for the drafts.
  return state_->proposer.run(batch, draft_logits, options);
}

void Runner::append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                    const std::int32_t* counts) {
  const std::scoped_lock lock(state_->mutex);
  RequestTable& requests = state_->requests;
  Backend& backend = *state_->backend;
  const std::vector<int> slots = state_->slots_to_append(req_ids, token_ids, counts);
  if (slots.empty()) return;
  state_->stepper.unstage();
  std::vector<bool> in_bulk(slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < 0) continue;
    // The host cannot read a GPU's counts, so there each request gets room for a whole row.
    const bool counted = counts != nullptr && backend.on_host();
    const int most = counted ? counts[i] : static_cast<int>(token_ids.columns);
    in_bulk[i] = requests.is_bulk_change(slots[i], most);
    requests.reserve(slots[i], most);
  }
  const Buffer slot_ids = uploaded<std::int32_t>(backend, slots);
  AppendJob job{requests.slots(),
                static_cast<int>(slots.size()),
                as<std::int32_t>(slot_ids),
                token_ids,
                counts,
                {}};
  if (std::find(in_bulk.begin(), in_bulk.end(), true) == in_bulk.end()) return backend.run(job);
  // One at a time, so that they can share a histogram.
  const Buffer bins = state_->allocate_bins();
  job.num_entries = 1;
  for (const bool bulk : in_bulk) {
    job.histogram = {bulk ? as<std::uint32_t>(bins) : nullptr, config().vocab_size};
    backend.run(job);
    ++job.slot_ids;
    job.token_ids.data = job.token_ids.row(1);
    if (counts != nullptr) ++job.counts;
  }
}

void Runner::truncate(std::string_view req_id, int output_len) {
  const std::scoped_lock lock(state_->mutex);
  RequestTable& requests = state_->requests;
  const int slot = requests.slot_of(req_id);
  RequestTable::Record& record = *requests.record(slot);
  const int prompt_length = record.request.slot().prompt_length;
  check_range("output_len", output_len, 0, requests.length_at_most(slot) - prompt_length);
  const int length = prompt_length + output_len;
  const Buffer bins = requests.is_bulk_change(slot, requests.length_at_most(slot) - length)
                          ? state_->allocate_bins()
                          : nullptr;
  if (output_len == 0 && !record.request.info()->prompt_scores)
    record.request.reset_prompt_scores();
  state_->backend->run(
      TruncateJob{requests.slots(), slot, length, {as<std::uint32_t>(bins), config().vocab_size}});
  record.length_bound = length + record.last_reserved;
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
  state_->slots_to_append(req_ids, token_ids, counts);
}

void Runner::score_prompt(std::string_view req_id, const Logits& logits, int start) {
  const std::scoped_lock lock(state_->mutex);
  StoredRequest& request = state_->requests.record(state_->requests.slot_of(req_id))->request;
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
  backend.fill(rows.get(), ~0U, vocab_size * kNumStages);  // a NaN marks a stage that did not apply
  state_->stepper.run(state_->stepper.prepare({req_id}, {}, true), logits,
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
  return state_->requests.record(state_->requests.slot_of(req_id))->request.slot().seed;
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
