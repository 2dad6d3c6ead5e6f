// All that dp/ may do to a runner beyond its public calls.
#pragma once

#include "runner/runner_state.h"

namespace samedraw {

// Holds the runner's lock while it lives, so the runner's own calls cannot be made meanwhile.
class LockedRunner {
 public:
  explicit LockedRunner(Runner& runner) : state_(*runner.state_), lock_(state_.mutex) {}

  [[nodiscard]] const RunnerConfig& config() const { return state_.config; }
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const { return state_.backend; }
  [[nodiscard]] const RequestTable& requests() const { return state_.requests; }
  [[nodiscard]] StoredRequest& request(std::string_view id) const {
    return state_.requests.request(id);
  }

  // See `RequestTable`. `replace` adds all the requests that were built.
  void build(std::string_view id, IdSpan prompt, const SamplingParams& params, IdSpan output) {
    built_.push_back(state_.requests.build(id, prompt, params, output, {}));
  }
  void replace(std::span<const std::string_view> removed) {
    state_.requests.replace(removed, built_);
    built_.clear();
  }

  // Takes the runner's steps.
  [[nodiscard]] Stepper& stepper() const { return state_.stepper; }
  // Takes a part of a step, which the `launch` of the whole step may do. See `Stepper::part_of`.
  [[nodiscard]] Stepper& part_stepper() const { return state_.part_stepper; }

 private:
  Runner::State& state_;
  std::scoped_lock<NonReentrantMutex> lock_;
  std::vector<RequestTable::Pending> built_;
};

}  // namespace samedraw
