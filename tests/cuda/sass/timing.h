// A model of how long a launch takes on an H100, from the compiler's own stall counts and assumed
// latencies. It compares versions of a kernel, and is no measurement.
#pragma once

#include "machine.h"

namespace sass {

using Cycles = std::int64_t;

struct Profile {
  Cycles cycles = 0;              // of the busiest multiprocessor
  std::size_t bytes_touched = 0;  // of global memory, in whole sectors
  // For each instruction: how often a warp ran it, and how long the first warp of the block that
  // ended last waited to run it.
  std::vector<std::int64_t> runs;
  std::vector<Cycles> waits;
};

// How many of the launch's blocks a multiprocessor holds at once.
unsigned resident_blocks(const Launch& launch);

// Runs the launch with each instruction at its modelled time.
Profile run_timed(const Launch& launch, int multiprocessors);

}  // namespace sass
