// How the ranks of a sharded runner agree on its settings and its seed.
#pragma once

#include "samedraw/dp/sharded_runner.h"

namespace samedraw::dp {

// What every rank takes from rank 0, besides the seed.
struct SharedStart {
  std::int64_t number = 0;    // tells this sharded runner from others on the group
  std::uint64_t entropy = 0;  // for the requests that get no seed from their caller
};

// Makes this rank's runner, with rank 0's seed or with none.
Runner start_runner(Group& group, RunnerConfig config, Layout layout, bool lockstep,
                    SharedStart& shared);

}  // namespace samedraw::dp
