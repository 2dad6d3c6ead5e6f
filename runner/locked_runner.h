// All that dp/ needs of a runner beyond its public calls.
#pragma once

#include <functional>

#include "runner/steps/batch.h"
#include "sampling/jobs/jobs.h"

namespace samedraw {

class StoredRequest;

// Holds the runner's lock while it lives, so the runner's own calls cannot be made meanwhile.
class LockedRunner {
 public:
  explicit LockedRunner(Runner& runner);
  LockedRunner(const LockedRunner&) = delete;
  LockedRunner& operator=(const LockedRunner&) = delete;
  ~LockedRunner();

  [[nodiscard]] const RunnerConfig& config() const;
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const;

  [[nodiscard]] std::vector<std::string_view> ids() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool contains(std::string_view id) const;
  [[nodiscard]] const Slot& slot_of(std::string_view id) const;
  // The job that `Runner::score_prompt` runs for so many rows, without its logits. There is none if
  // no score is wanted of them.
  std::optional<ScoreJob> prompt_job(std::string_view id, std::int64_t rows, int start);
  // Why the request's logits processor failed, or nothing.
  [[nodiscard]] std::string_view processor_error(std::string_view id) const;
  void set_processor_error(std::string_view id, std::string_view message);

  // Several changes as one. `build` checks a new request and takes its memory. `replace` removes
  // some requests and adds all that were built. Its caller has checked the ids and the room.
  void build(std::string_view id, IdSpan prompt, const SamplingParams& params, IdSpan output);
  void replace(std::span<const std::string_view> removed);

  std::shared_ptr<const Batch> prepare(const std::vector<ReqId>& req_ids,
                                       const PrepareOptions& options, bool flat_top_n);
  void check_run(const Batch& batch, const Logits& logits, const RunOptions& options) const;
  // `Runner::run`, with `launch` in place of the backend and of the logits processors.
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const RunOptions& options, const std::function<void(const StepJob&)>& launch);

  // A step of the entries of `whole` that are `picked`, whose output has the same arrays and
  // widths. With `in_place` the other entries stay as idle ones, so that it reads the same logits.
  std::shared_ptr<const Batch> part_of(const Batch& whole, const std::vector<bool>& picked,
                                       bool in_place);
  // Uploads such a step for a graph's next replay.
  void stage_part(const std::shared_ptr<const Batch>& part);
  // It may be called from `run`'s `launch`.
  void run_part(const std::shared_ptr<const Batch>& part, const Logits& logits,
                const RunOptions& options);

 private:
  struct Arrivals;

  [[nodiscard]] StoredRequest& request(std::string_view id) const;

  Runner::State& state_;
  std::unique_ptr<Arrivals> arrivals_;  // null until one is built
};

}  // namespace samedraw
