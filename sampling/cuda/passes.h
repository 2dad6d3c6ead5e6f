// A Team's passes over a row (see sampling/team.h).
#pragma once

#include "sampling/cuda/scan.h"
#include "sampling/draw.h"

namespace samedraw::cuda {

SAMEDRAW_OUTLINE inline void refresh_tiles(Row row, const std::uint32_t* stale, float* tile_max) {
  scan_tiles(
      row, [&](int tile) { return stale[tile] != 0; },
      [&](const Octet& x, int id) {
        const float highest = tile_maximum(x);
        if (id % kTileSize == 0 && id < row.size) tile_max[id / kTileSize] = highest;
      });
  __syncthreads();
}

template <class Term>
SAMEDRAW_OUTLINE Sums<Term> sum_band(Row row, Band band, Term term) {
  Sums<Term> sums{};
  scan_band(row, band, [&](const BandOctet& octet) {
    std::array<Octet, Term::size> terms;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const auto values = term(octet.x[i]);
      SAMEDRAW_UNROLL
      for (int n = 0; n < Term::size; ++n) terms[n][i] = octet.inside(i) ? values[n] : 0.0F;
    }
    // Converting to 64 bits is slow, on GeForce cards very much so, and most tiles do not need it.
    const bool small = term.small(octet.tile_max);
    SAMEDRAW_UNROLL
    for (int n = 0; n < Term::size; ++n) {
      if (small) {
        std::int32_t sum = 0;
        SAMEDRAW_UNROLL
        for (int i = 0; i < kOctet; ++i) sum += static_cast<std::int32_t>(terms[n][i]);
        sums[n] += static_cast<std::uint32_t>(sum);
      } else {
        SAMEDRAW_UNROLL
        for (int i = 0; i < kOctet; ++i) sums[n] += truncate_term(terms[n][i]);
      }
    }
  });
  return reduce<Add>(sums);
}

SAMEDRAW_OUTLINE inline Extent band_extent(Row row, Band band) {
  Extent own{kInfinity, -kInfinity};
  scan_band(row, band, [&](const BandOctet& octet) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (octet.inside(i)) own = {lesser(own.lowest, octet.x[i]), greater(own.highest, octet.x[i])};
    }
  });
  const auto ends = reduce<Max, 2>({~ordinal(own.lowest), ordinal(own.highest)});
  return {from_ordinal(~static_cast<std::uint32_t>(ends[0])),
          from_ordinal(static_cast<std::uint32_t>(ends[1]))};
}

SAMEDRAW_OUTLINE inline int collect_band(Row row, Band band, Key* keys, int room) {
  std::uint32_t& found = team_memory().num_found;
  __syncthreads();
  if (thread_index() == 0) found = 0;
  scan_band(row, band, [&](const BandOctet& octet) {
    std::uint32_t count = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) count += octet.inside(i) ? 1 : 0;
    if (count == 0) return;
    std::uint32_t place = atomicAdd(&found, count);
    if (place + count > static_cast<std::uint32_t>(room)) return;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (octet.inside(i)) keys[place++] = make_key(octet.x[i], octet.id + i);
    }
  });
  __syncthreads();
  return static_cast<int>(found);
}

// A warp's lanes share their best score as they go, which only spares them work.
SAMEDRAW_OUTLINE inline Key draw_in_band(Row row, Band band, Draw draw, Key best) {
  const auto share_best = [&] {
    const unsigned score = __reduce_max_sync(kAllLanes, static_cast<unsigned>(best >> 32));
    best = greater(best, Key{score} << 32);
  };
  const auto visit = [&](const BandOctet& octet) {
    const std::uint64_t limit = draw.hash_limit(octet.tile_max, best);
    if (limit == 0) return;
    const auto highest_hash = static_cast<std::uint32_t>(limit - 1);
    unsigned hopeful = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const bool lucky = draw.noise.hash(octet.id + i) <= highest_hash;
      hopeful |= lucky && octet.inside(i) ? 1U << i : 0U;
    }
    for (; hopeful != 0; hopeful &= hopeful - 1) {
      const int chosen = __ffs(static_cast<int>(hopeful)) - 1;
      float x = octet.x[0];
      SAMEDRAW_UNROLL
      for (int i = 1; i < kOctet; ++i) x = i == chosen ? octet.x[i] : x;
      const int id = octet.id + chosen;
      best = draw.challenge(best, clean(x), id, draw.noise.hash(id));
    }
  };
  scan_band(row, band, visit, share_best);
  return reduce<Max>(best);
}

}  // namespace samedraw::cuda
