// Which controls a request's parameters turn on.
#pragma once

#include "samedraw/config.h"
#include "sampling/jobs/stage_traits.h"

namespace samedraw {

bool is_greedy(const SamplingParams& params);
// False if the request is greedy both inside a think block and outside it.
bool draws(const SamplingParams& params);
// Whether the request's draws carry the runner's watermark.
bool is_marked(const SamplingParams& params, const RunnerConfig& config);
// Whether a repetition inside a think block closes that block.
bool ends_thinking_at_loop(const SamplingParams& params);

// The stages that the request has outside a think block.
StageSet stages_of(const SamplingParams& params, const RunnerConfig& config);

// The name of a control that needs the request's history, or nothing.
std::string_view control_with_history(const SamplingParams& params, const RunnerConfig& config);
// The name of a control that needs the request's prompt, or nothing.
std::string_view control_with_prompt(const SamplingParams& params, const RunnerConfig& config);

}  // namespace samedraw
