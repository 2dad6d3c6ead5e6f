// The seed that a request's noise comes from.
#pragma once

#include "samedraw/config.h"

namespace samedraw {

// From the operating system, so that forked processes differ too.
std::uint64_t fresh_seed();

// The request's own seed, or else one derived from the runner's. Empty if neither has a seed.
std::optional<std::uint64_t> given_seed(const RunnerConfig& config, const SamplingParams& params,
                                        std::string_view req_id);

}  // namespace samedraw
