// Turns a request's parameters into a `Slot`.
#pragma once

#include <functional>
#include <vector>

#include "samedraw/config.h"
#include "sampling/device/backend.h"

namespace samedraw {

// What `logprobs` or `prompt_logprobs`, and the named ids that go with it, ask for.
ReportOptions report_options_for(std::optional<Int> top_n, const TokenIds& named_ids,
                                 int vocab_size);

class SlotBuilder {
 public:
  // `params` are valid for `config`.
  SlotBuilder(const RunnerConfig& config, const SamplingParams& params, std::string_view req_id,
              IdSpan prompt);
  SlotBuilder(const SlotBuilder&) = delete;
  SlotBuilder& operator=(const SlotBuilder&) = delete;

  // All the arrays that the slot points to, other than its history, end to end.
  [[nodiscard]] const std::vector<std::int32_t>& arrays() const { return arrays_; }
  // The slot's pointers are null until `slot_at` sets them.
  [[nodiscard]] const Slot& slot() const { return slot_; }
  // Points the slot at a copy of `arrays()` at `base`, and returns it. It has no history yet.
  const Slot& slot_at(const std::int32_t* base);

 private:
  void add_stopping(const RunnerConfig& config, const SamplingParams& params);
  void add_edits(const RunnerConfig& config, const SamplingParams& params, IdSpan prompt);
  void add_thinking(const RunnerConfig& config, const SamplingParams& params);
  void add_position_edits(const SamplingParams& params);

  // Adds `values` to the arrays, and has `slot_at` point `field` at them.
  template <class Pointer>
  void pack(Pointer& field, const std::vector<std::int32_t>& values);

  Slot slot_{};
  std::vector<std::int32_t> arrays_;
  std::vector<std::function<void(const std::int32_t*)>> bind_fields_;
};

// Which parts of the scratch memory the request's steps use.
ScratchNeeds needs_of(const Slot& slot, int vocab_size);

}  // namespace samedraw
