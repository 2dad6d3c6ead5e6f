#include "runner/locked_runner.h"

#include "runner/outputs/manifest.h"
#include "runner/runner_state.h"

namespace samedraw {

struct LockedRunner::Arrivals : std::vector<RequestTable::Arrival> {};

LockedRunner::LockedRunner(Runner& runner) : state_(*runner.state_) { state_.mutex.lock(); }

LockedRunner::~LockedRunner() {
  arrivals_.reset();
  state_.mutex.unlock();
}

const RunnerConfig& LockedRunner::config() const { return state_.config; }
const std::shared_ptr<Backend>& LockedRunner::backend() const { return state_.backend; }
std::vector<std::string_view> LockedRunner::ids() const { return state_.requests.ids(); }
int LockedRunner::size() const { return state_.requests.size(); }
bool LockedRunner::contains(std::string_view id) const { return state_.requests.contains(id); }
const Slot& LockedRunner::slot_of(std::string_view id) const { return request(id).slot(); }

StoredRequest& LockedRunner::request(std::string_view id) const {
  return state_.requests.record(state_.requests.slot_of(id))->request;
}

std::optional<ScoreJob> LockedRunner::prompt_job(std::string_view id, std::int64_t rows,
                                                 int start) {
  return request(id).prompt_job({.rows = rows}, start);
}

std::string_view LockedRunner::processor_error(std::string_view id) const {
  return request(id).info()->processor_error;
}

void LockedRunner::set_processor_error(std::string_view id, std::string_view message) {
  if (message != processor_error(id)) request(id).set_info(request(id).info_with_error(message));
}

void LockedRunner::build(std::string_view id, IdSpan prompt, const SamplingParams& params,
                         IdSpan output) {
  if (!arrivals_) arrivals_ = std::make_unique<Arrivals>();
  arrivals_->push_back(state_.requests.build(id, prompt, params, output, {}));
}

void LockedRunner::replace(std::span<const std::string_view> removed) {
  state_.requests.replace(removed, arrivals_ ? *arrivals_ : std::span<RequestTable::Arrival>());
  arrivals_.reset();
}

std::shared_ptr<const Batch> LockedRunner::prepare(const std::vector<ReqId>& req_ids,
                                                   const PrepareOptions& options, bool flat_top_n) {
  return state_.stepper.prepare(req_ids, options, flat_top_n);
}

void LockedRunner::check_run(const Batch& batch, const Logits& logits,
                             const RunOptions& options) const {
  state_.stepper.check_run(batch, logits, options);
}

Output LockedRunner::run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                         const RunOptions& options,
                         const std::function<void(const StepJob&)>& launch) {
  return state_.stepper.run(batch, logits, options, nullptr, launch);
}

std::shared_ptr<const Batch> LockedRunner::part_of(const Batch& whole,
                                                   const std::vector<bool>& picked, bool in_place) {
  const Manifest& all = *whole.manifest;
  auto manifest =
      std::make_shared<Manifest>(Manifest{all.vocab_size, {}, all.max_tokens, all.shape});
  auto part = std::make_shared<Batch>();
  part->owner = &state_.part_stepper;
  part->has_room = true;
  Place next;
  for (std::size_t i = 0; i < picked.size(); ++i) {
    if (!picked[i] && !in_place) continue;
    Manifest::Entry entry = all.entries[i];
    if (!in_place) {
      entry.place = next;
      next = next.after(entry.rows, entry.request->report, all.vocab_size, all.shape.columns);
    }
    part->slots.push_back(picked[i] ? whole.slots[i] : -1);
    part->serials.push_back(whole.serials[i]);
    if (!whole.host_drafts.empty()) part->host_drafts.push_back(whole.host_drafts[i]);
    if (picked[i] && state_.requests.record(whole.slots[i])->request.has_processors())
      part->processed_rows += entry.rows;
    manifest->entries.push_back(std::move(entry));
  }
  if (!in_place) manifest->shape.rows = next.row;
  part->manifest = std::move(manifest);
  return part;
}

void LockedRunner::stage_part(const std::shared_ptr<const Batch>& part) {
  state_.part_stepper.staged_entries(part, {});
}

void LockedRunner::run_part(const std::shared_ptr<const Batch>& part, const Logits& logits,
                            const RunOptions& options) {
  state_.part_stepper.run(part, logits, options);
}

}  // namespace samedraw
