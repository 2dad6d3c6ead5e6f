// One instruction set's Team, behind plain functions. The tests themselves are compiled for any
// processor, so they can leave out a set that it lacks.
#pragma once

#include "sampling/cpu/kernels.h"
#include "sampling/row/draw.h"
#include "sampling/row/ranking.h"
#include "sampling/row/row.h"

namespace samedraw {

template <class Term>
struct SumPass {
  Sums<Term> (*sum_terms)(const Worker&, const Row&, const Band&, const Term&);
};

struct Passes : SumPass<CountTerm>,
                SumPass<MassTerm>,
                SumPass<DepthTerm>,
                SumPass<GapTerm>,
                SumPass<DeviationTerm> {
  Summary (*summarize)(const Worker&, const Row&);
  int (*summarize_masked)(const Row&, float* tile_max, float* masked_max);
  void (*refresh)(const Worker&, const Row&, const std::uint32_t* stale, float* tile_max);
  RoughMass (*rough_mass)(const Worker&, const Row&, const Band&, const Scale&);
  Extent (*extent)(const Worker&, const Row&, const Band&);
  int (*collect)(const Worker&, const Row&, const Band&, Key* keys, int room);
  int (*list_first)(const Row&, const Band&, int k, Key* keys);
  Key (*draw)(const Worker&, const Row&, const Band&, const Draw&, Key best);
  Cut (*select)(const Worker&, const Key* keys, int n, const Ranking&, Mass need);
};

namespace portable {
extern const Passes kPasses;
}
namespace avx2 {
extern const Passes kPasses;
}
namespace avx512 {
extern const Passes kPasses;
}
namespace neon {
extern const Passes kPasses;
}

}  // namespace samedraw
