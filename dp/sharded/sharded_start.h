// How the ranks of a sharded runner agree on its settings and its seed.
#pragma once

#include "samedraw/dp/sharded_runner.h"

namespace samedraw::dp {

// What every rank takes from rank 0.
struct SharedStart {
  std::optional<std::uint64_t> seed;
  std::int64_t number = 0;            // tells this sharded runner from others on the group
  std::uint64_t entropy = 0;          // the seeds of requests that have none are derived from this
  std::uint64_t key_fingerprint = 0;  // of the watermark, for the other ranks to compare

  // What travels: see dp/group/encoding.h.
  static void for_each_member(auto& shared, auto visit) {
    visit("seed", shared.seed);
    visit("number", shared.number);
    visit("entropy", shared.entropy);
    visit("key_fingerprint", shared.key_fingerprint);
  }
};

// Makes this rank's runner, with rank 0's seed, and fills in `shared`. If rank 0 has no seed,
// another rank's is refused, since the draws would not be repeatable as that rank expects.
Runner start_runner(Group& group, RunnerConfig config, Layout layout, bool lockstep,
                    SharedStart& shared);

}  // namespace samedraw::dp
