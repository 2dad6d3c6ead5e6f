// The vector passes over a band of a row. Each takes a range of tiles, so threads can share a row.
#pragma once

#include "sampling/cpu/tiles.h"
#include "sampling/draw.h"
#include "sampling/team.h"

namespace samedraw::SAMEDRAW_ISA {

// A pass that computes leaves memory idle, so it fetches the row that this thread samples next.
struct Lookahead {
  const char* row = nullptr;
  int tile_bytes = 0;

  SAMEDRAW_INLINE void fetch(int tile) const {
    if (row == nullptr) return;
    const char* from = row + std::int64_t{tile} * tile_bytes;
    for (int line = 0; line < tile_bytes; line += 256) {
      for (int i = 0; i < 256; i += 64) __builtin_prefetch(from + line + i, 0, 2);
    }
  }
};

SAMEDRAW_INLINE Words truncated(Floats v) {
  return bits_as<Words>(__builtin_convertvector(v, Ints));
}

// Terms that are not small are split in two at bit 20, which floats can do exactly.
template <bool kSmall, class Term, class T>
SAMEDRAW_INLINE void sum_tile(const T* values, float least, const Term& term,
                              std::array<WideSum, Term::size>& sums) {
  std::array<Words, Term::size> low{};
  std::array<Words, Term::size> high{};
#pragma GCC unroll 4
  for (int i = 0; i < kTileSize; i += kLanes) {
    const Floats x = load(values + i);
    const auto terms = term(x);
    for (int n = 0; n < Term::size; ++n) {
      Floats value = where(x >= least, terms[n]);
      if constexpr (!kSmall) {
        const Words upper = truncated(value * 0x1p-20F);
        high[n] += upper;
        value = fma(__builtin_convertvector(bits_as<Ints>(upper), Floats), splat(-0x1p20F), value);
      }
      low[n] += truncated(value);
    }
  }
  for (int n = 0; n < Term::size; ++n) {
    sums[n].add(low[n]);
    if constexpr (!kSmall) sums[n].add(high[n], 20);
  }
}

template <class Term>
Sums<Term> sum_pass(const Row& row, TileRange range, const Band& band, const Term term,
                    const Lookahead ahead) {
  std::array<WideSum, Term::size> sums{};
  const float hi = value_of(band.hi);
  for_tiles_in(row, range, band, [&](int tile, const auto* values, float least) {
    ahead.fetch(tile);
    if (term.small(lesser(row.tile_max[tile], hi))) {
      sum_tile<true>(values, least, term, sums);
    } else {
      sum_tile<false>(values, least, term, sums);
    }
  });
  Sums<Term> totals{};
  for (int n = 0; n < Term::size; ++n) totals[n] = sums[n].total();
  return totals;
}

inline Extent extent_pass(const Row& row, TileRange range, const Band& band) {
  Floats low = splat(kInfinity);
  Floats high = splat(-kInfinity);
  for_tiles_in(row, range, band, [&](int /*tile*/, const auto* values, float least) {
    Floats tile_low = splat(kInfinity);
    Floats tile_high = splat(-kInfinity);
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Floats x = load(values + i);
      tile_low = lane_min(x >= least ? x : splat(kInfinity), tile_low);
      tile_high = lane_max(x, tile_high);
    }
    low = lane_min(tile_low, low);
    high = lane_max(tile_high >= least ? tile_high : high, high);
  });
  return {lowest(low) + 0.0F, highest(high) + 0.0F};
}

SAMEDRAW_INLINE float widen(float x) { return x; }

inline int collect_pass(const Row& row, const Band& band, Key* keys, int room) {
  int count = 0;
  for (int group = 0; group < row.tiles() && count <= room; group += kTileGroup) {
    const TileRange range{group, lesser(group + kTileGroup, row.tiles())};
    for_tiles_in(row, range, band, [&](int tile, const auto* values, float least) {
      for (int half = 0; half < kTileSize; half += 64) {
        const std::uint64_t bits = test_64(values + half, [=](Floats x) { return x >= least; });
        Key* next = keys + lesser(count, room);
        count += __builtin_popcountll(bits);
        if (count > room) return;
        for_each_bit(bits, half,
                     [&](int i) { *next++ = make_key(widen(values[i]), tile * kTileSize + i); });
      }
    });
  }
  return count;
}

// Hashes a tile in vectors, and reads a logit only where the hash is low enough to win.
SAMEDRAW_INLINE Key draw_tile(const Row& row, int tile, const Band& band, const Draw& draw,
                              Key best) {
  const std::uint64_t limit = draw.hash_limit(row.tile_max[tile], best);
  if (limit == 0) return best;
  // Finishing a hash changes only its low 16 bits.
  const auto highest_hash = static_cast<std::uint32_t>(limit - 1) | 0xffffU;
  alignas(Words) std::array<std::uint32_t, kTileSize> hashes;
  Words scaled_ids =
      (lane_numbers() + static_cast<std::uint32_t>(tile * kTileSize)) * Noise::kIdFactor;
  Words least = ~Words{};
#pragma GCC unroll 8
  for (int i = 0; i < kTileSize; i += kLanes, scaled_ids += kLanes * Noise::kIdFactor) {
    const Words hash = draw.noise.unfinished(scaled_ids);
    store(hashes.data() + i, hash);
    least = lane_min(hash, least);
  }
  if (bitmask(least <= highest_hash) == 0) return best;
  for (int half = 0; half < kTileSize; half += 64) {
    std::uint64_t bits = 0;
    for (int i = 0; i < 64; i += kLanes) {
      bits |= bitmask(load_as<Words>(hashes.data() + half + i) <= highest_hash) << i;
    }
    for_each_bit(bits, half, [&](int i) {
      const int id = tile * kTileSize + i;
      if (id >= row.size) return;
      const float x = row.at(id);
      if (band.contains(make_key(x, id)))
        best = draw.challenge(best, x, id, Noise::finish(hashes[i]));
    });
  }
  return best;
}

inline Key draw_pass(const Row& row, TileRange range, const Band& band, const Draw draw, Key best,
                     const Lookahead ahead) {
  // The likeliest tiles go first, since a high score early rules more tokens out.
  const float lo = value_of(band.lo);
  const float likely = greater(lo, round_up(draw.scale.top - 3.0 * draw.scale.temperature));
  for_tiles_reaching(row, range, likely, [&](int tile) {
    ahead.fetch(tile);
    best = draw_tile(row, tile, band, draw, best);
  });
  if (likely == lo) return best;
  for_tiles_reaching(row, range, lo, [&](int tile) {
    if (row.tile_max[tile] >= likely) return;
    ahead.fetch(tile);
    best = draw_tile(row, tile, band, draw, best);
  });
  return best;
}

}  // namespace samedraw::SAMEDRAW_ISA
