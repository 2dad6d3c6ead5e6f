// Which controls a request's parameters turn on.
#pragma once

#include "samedraw/config.h"
#include "sampling/jobs/stage_traits.h"

namespace samedraw {

bool is_greedy(const SamplingParams& params);
// Whether any row uses noise, inside a think block or outside.
bool draws(const SamplingParams& params);
// Whether the runner's watermark takes the seed's place in those draws.
bool is_marked(const SamplingParams& params, const RunnerConfig& config);
// Whether a repetition inside a think block closes that block.
bool ends_thinking_at_loop(const SamplingParams& params);

// The rows of the table in samedraw/stages.h that are on, outside a think block.
StageSet stages_of(const SamplingParams& params, const RunnerConfig& config);

// The name of a control that needs the request's history, or nothing.
std::string_view control_with_history(const SamplingParams& params, const RunnerConfig& config);
// The same for its prompt.
std::string_view control_with_prompt(const SamplingParams& params, const RunnerConfig& config);

}  // namespace samedraw
