// Compiled once per instruction set.
#include "tests/sampling/cpu/passes.h"

#include "sampling/cpu/team.h"

namespace samedraw::SAMEDRAW_ISA {

template <class Term>
constexpr SumPass<Term> kSum = {
    [](const Worker& worker, const Row& row, const Band& band, const Term& term) {
      return CpuTeam(worker).sum_terms(row, band, term);
    }};

constinit const Passes kPasses = {
    kSum<CountTerm>,
    kSum<MassTerm>,
    kSum<DepthTerm>,
    kSum<GapTerm>,
    kSum<DeviationTerm>,
    [](const Worker& worker, const Row& row) { return CpuTeam(worker).summarize(row, 0); },
    [](const Row& row, float* tile_max, float* masked_max) {
      return summarize_masked(row, {0, row.tiles()}, tile_max, masked_max);
    },
    [](const Worker& worker, const Row& row, const std::uint32_t* stale, float* tile_max) {
      CpuTeam(worker).refresh(row, stale, tile_max);
    },
    [](const Worker& worker, const Row& row, const Band& band, const Scale& scale) {
      return CpuTeam(worker).rough_mass(row, band, scale);
    },
    [](const Worker& worker, const Row& row, const Band& band) {
      return CpuTeam(worker).extent(row, band);
    },
    [](const Worker& worker, const Row& row, const Band& band, Key* keys, int room) {
      return CpuTeam(worker).collect(row, band, keys, room);
    },
    list_first_keys,
    [](const Worker& worker, const Row& row, const Band& band, const Draw& draw, Key best) {
      return CpuTeam(worker).draw(row, band, draw, best);
    },
    [](const Worker& worker, const Key* keys, int n, const Ranking& ranking, Mass need) {
      return CpuTeam(worker).select(keys, n, ranking, need);
    },
};

}  // namespace samedraw::SAMEDRAW_ISA
