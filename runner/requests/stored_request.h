// The host's record of a request, which owns the request's device memory.
#pragma once

#include "runner/outputs/manifest.h"
#include "runner/requests/footprint.h"
#include "samedraw/config.h"
#include "samedraw/output.h"
#include "sampling/device/backend.h"

namespace samedraw {

class StoredRequest {
 public:
  // Checks the request and uploads its arrays. `position` overrides that of the next draw.
  StoredRequest(const RunnerConfig& config, std::shared_ptr<Backend> backend, std::string_view id,
                std::span<const std::int32_t> prompt, const SamplingParams& params,
                std::span<const std::int32_t> output, std::optional<std::uint32_t> position);

  [[nodiscard]] const Slot& slot() const { return slot_; }
  [[nodiscard]] const SlotState& initial_state() const { return initial_state_; }
  [[nodiscard]] const std::shared_ptr<const RequestInfo>& info() const { return info_; }
  [[nodiscard]] std::size_t memory_bytes() const;
  // Which parts of the scratch memory its steps and its prompt's scores use.
  [[nodiscard]] ScratchNeeds needs() const;

  // Makes room for a history of `length` tokens. If this returns true, `slot()` has changed.
  bool reserve(std::int64_t length);

  // Setting an error takes two calls, so that a caller can do all that may throw before it changes
  // anything.
  [[nodiscard]] std::shared_ptr<const RequestInfo> info_with_error(std::string_view message) const;
  void set_info(std::shared_ptr<const RequestInfo> info) noexcept { info_ = std::move(info); }

  [[nodiscard]] bool has_processors() const { return !processors_.empty(); }
  // Runs the logits processors on a row. If one fails, keeps its message and returns false.
  bool process(std::span<const std::int32_t> output, std::span<float> row);

  // The job that scores prompt tokens from the logits at positions `start` onward. Empty if the
  // request wants none of those tokens scored. The caller has checked that the rows fit the prompt.
  std::optional<ScoreJob> prompt_job(const Logits& logits, int start);
  [[nodiscard]] bool wants_prompt_scores() const { return prompt_.options.logprobs; }
  // Gives the request new prompt scores, with no token scored.
  void reset_prompt_scores();
  // Call before a step. Its output will share the scores, so a later `prompt_job` copies them
  // first.
  void share_prompt_scores();
  // Call after that step, if it was committed, to drop the scores. It must not throw, or the caller
  // would never get the committed tokens.
  void deliver_prompt_scores() noexcept;

 private:
  void upload_history(const Slot& host_slot, std::span<const std::int32_t> prompt,
                      std::span<const std::int32_t> output);
  // The capacity to give a history of `length` tokens, with room to grow.
  [[nodiscard]] int capacity_for(std::int64_t length) const;
  void set_prompt_scores(std::shared_ptr<const Scores> scores);

  std::shared_ptr<Backend> backend_;
  int vocab_size_;
  bool masks_nans_;
  Slot slot_{};
  SlotState initial_state_{};
  Buffer arrays_;
  std::size_t arrays_bytes_ = 0;
  Buffer history_;
  std::shared_ptr<const RequestInfo> info_;

  std::vector<LogitsProcessor> processors_;
  TokenIds prompt_for_processors_;

  PromptReport prompt_;
  Buffer prompt_named_ids_;
  bool prompt_scores_shared_ = false;
  // Made ahead, so that `deliver_prompt_scores` allocates nothing.
  std::shared_ptr<const RequestInfo> info_once_delivered_;
};

}  // namespace samedraw
