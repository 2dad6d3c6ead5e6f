// All that dp/ may do to a runner beyond its public calls. It hands out neither the request table
// nor the steppers.
#pragma once

#include "runner/runner_state.h"

namespace samedraw {

// Holds the runner's lock while it lives, so the runner's own calls cannot be made meanwhile.
class LockedRunner {
 public:
  explicit LockedRunner(Runner& runner) : state_(*runner.state_), lock_(state_.mutex) {}

  [[nodiscard]] const RunnerConfig& config() const { return state_.config; }
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const { return state_.backend; }

  [[nodiscard]] auto req_ids() const { return state_.requests.ids(); }
  [[nodiscard]] int size() const { return state_.requests.size(); }
  [[nodiscard]] bool contains(std::string_view id) const { return state_.requests.contains(id); }
  [[nodiscard]] const Slot& slot(std::string_view id) const { return request(id).slot(); }
  // Where the scores of `rows` prompt tokens go, from position `start` on.
  std::optional<ScoreJob> prompt_job(std::string_view id, std::int64_t rows, int start) {
    return request(id).prompt_job({.rows = rows}, start);
  }

  // A request's logits processors run on one rank, which passes their error on to the others.
  [[nodiscard]] bool has_processors(std::string_view id) const {
    return request(id).has_processors();
  }
  [[nodiscard]] std::string_view error(std::string_view id) const {
    return request(id).info()->error_message;
  }
  void set_error(std::string_view id, std::string_view message) {
    if (message != error(id)) request(id).set_info(request(id).info_with_error(message));
  }

  // See `RequestTable`. `replace` adds all the requests that were built.
  void build(std::string_view id, IdSpan prompt, const SamplingParams& params, IdSpan output) {
    built_.push_back(state_.requests.build(id, prompt, params, output, {}));
  }
  void replace(std::span<const std::string_view> removed) {
    state_.requests.replace(removed, built_);
    built_.clear();
  }

  // A step whose job goes to `launch`, and not to the backend. See `Stepper`.
  std::shared_ptr<const Batch> prepare(const std::vector<ReqId>& ids, const PrepareOptions& options,
                                       bool flat_top_n) {
    return state_.stepper.prepare(ids, options, flat_top_n);
  }
  void check_run(const Batch& batch, const Logits& logits, const RunOptions& options) const {
    state_.stepper.check_run(batch, logits, options);
  }
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const RunOptions& options, const std::function<void(const StepJob&)>& launch) {
    return state_.stepper.run(batch, logits, options, /*trace=*/nullptr, launch);
  }

  // A part of that step, which `launch` may run. See `Stepper::part_of`.
  std::shared_ptr<const Batch> prepare_part(const Batch& whole, const std::vector<bool>& picked,
                                            bool in_place) {
    return state_.part_stepper.part_of(whole, picked, in_place);
  }
  void upload_part(const std::shared_ptr<const Batch>& part) {
    state_.part_stepper.entries_on_device(part, {});
  }
  void run_part(const std::shared_ptr<const Batch>& part, const Logits& logits,
                const RunOptions& options) {
    state_.part_stepper.run(part, logits, options);
  }

 private:
  [[nodiscard]] StoredRequest& request(std::string_view id) const {
    return state_.requests.request(id);
  }

  Runner::State& state_;
  std::scoped_lock<NonReentrantMutex> lock_;
  std::vector<RequestTable::Pending> built_;
};

}  // namespace samedraw
