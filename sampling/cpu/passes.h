// The vector passes over a band of a row. Each takes a range of tiles, so threads can share a row.
#pragma once

#include "sampling/cpu/pack.h"
#include "sampling/cpu/tiles.h"
#include "sampling/row/team.h"

// One function with no calls in its loop, so that its constants and sums stay in registers.
#define SAMEDRAW_PASS __attribute__((flatten, noinline))

namespace samedraw::SAMEDRAW_ISA {

// Prefetches the row that this thread samples next, bit by bit, during compute-bound passes over
// the present one. A pass works on a copy, which stays in registers.
struct Lookahead {
  const char* next = nullptr;
  const char* end = nullptr;
  int tile_bytes = 0;

  SAMEDRAW_INLINE void fetch_tile() {
    if (next == end) return;
    for (int line = 0; line < tile_bytes; line += 256) {
      for (int i = 0; i < 256; i += 64) __builtin_prefetch(next + line + i, 0, 2);
    }
    next += tile_bytes;
  }
};

SAMEDRAW_INLINE Words truncated(Floats v) {
  return bits_as<Words>(__builtin_convertvector(v, Ints));
}

// Sums a term over tiles. Where the term is 0 at the lowest logit that counts, `kClamp` raises the
// other logits to that one, which is cheaper than masking them.
template <class Term, bool kClamp>
class TermSum {
 public:
  explicit TermSum(const Term& term) : term_(term) {}

  // For terms below 2^30, four of which fit 32 bits.
  template <class T>
  SAMEDRAW_INLINE void add_small(const T* values, float least) {
    std::array<Words, Term::size> sums{};
    for_terms(values, least, [&](int n, int i, Floats value) {
      sums[n] += truncated(value);
      if (i % 4 < 3) return;
      low_[n].add(sums[n]);
      sums[n] = Words{};
    });
  }

  // Splits each term at bit 20, which floats can do exactly.
  template <class T>
  SAMEDRAW_INLINE void add_large(const T* values, float least) {
    std::array<Words, Term::size> low{};
    std::array<Words, Term::size> high{};
    for_terms(values, least, [&](int n, int /*i*/, Floats value) {
      const Words upper = truncated(value * 0x1p-20F);
      high[n] += upper;
      low[n] += truncated(
          fma(__builtin_convertvector(bits_as<Ints>(upper), Floats), splat(-0x1p20F), value));
    });
    for (int n = 0; n < Term::size; ++n) {
      low_[n].add(low[n]);
      high_[n].add(high[n]);
    }
  }

  [[nodiscard]] Sums<Term> totals() const {
    Sums<Term> totals{};
    for (int n = 0; n < Term::size; ++n) totals[n] = low_[n].total() + (high_[n].total() << 20);
    return totals;
  }

 private:
  // Calls add(n, i, term n of vector i of a pack) for a tile.
  template <class T, class F>
  SAMEDRAW_INLINE void for_terms(const T* values, float least, F add) const {
#pragma GCC unroll 1
    for (int first = 0; first < kTileSize; first += kPackVectors * kLanes) {
      const Pack x = load_pack(values + first);
      const auto terms =
          term_(kClamp ? Pack::of([&](int i) { return lane_max(x[i], splat(least)); }) : x);
      for (int n = 0; n < Term::size; ++n) {
#pragma GCC unroll 8
        for (int i = 0; i < kPackVectors; ++i)
          add(n, i, kClamp ? terms[n][i] : where(x[i] >= least, terms[n][i]));
      }
    }
  }

  Term term_;
  std::array<WideSum, Term::size> low_{};
  std::array<WideSum, Term::size> high_{};
};

template <bool kClamp, class Term>
SAMEDRAW_PASS Sums<Term> sum_tiles(const Row row, TileRange range, const Band band, const Term term,
                                   Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  TermSum<Term, kClamp> sum(term);
  const float lo = value_of(band.lo);
  const float hi = value_of(band.hi);
  float highest_small = -kInfinity;  // tiles with a maximum up to this have small terms
  for_tiles_in<false>(row, range, band, [&](const auto& tiles) {
    const float* tile_max = row.tile_max + tiles.first;
    // A tile that comes alone is quicker to ask about than to compare in vectors.
    std::uint64_t small =
        tiles.bits <= 1 ? 0 : tiles.bits & in_range(tile_max, -kInfinity, highest_small);
    for_each_bit(tiles.bits & ~small, 0, [&](int i) {
      const bool is_small = term.small(lesser(tile_max[i], hi), 30);
      small |= std::uint64_t{is_small} << i;
      highest_small = is_small ? greater(highest_small, tile_max[i]) : highest_small;
    });
    const float least = kClamp ? lo : tiles.least;
    tiles.for_each(small, [&](int /*tile*/, const auto* values) {
      ahead.fetch_tile();
      sum.add_small(values, least);
    });
    tiles.for_each(tiles.bits & ~small, [&](int /*tile*/, const auto* values) {
      ahead.fetch_tile();
      sum.add_large(values, least);
    });
  });
  lookahead = ahead;
  return sum.totals();
}

SAMEDRAW_PASS inline Sums<CountTerm> sum_pass(const Row row, TileRange range, const Band band,
                                              CountTerm /*term*/, Lookahead& /*ahead*/) {
  Ints counts{};
  for_tiles_in<false>(row, range, band, [&](const auto& tiles) {
    tiles.for_each(tiles.bits, [&](int /*tile*/, const auto* values) {
#pragma GCC unroll 8
      for (int i = 0; i < kTileSize; i += 2 * kLanes) {
        const auto x = load_unordered(values + i);
        counts -= (x[0] >= tiles.least) + (x[1] >= tiles.least);
      }
    });
  });
  return {static_cast<std::uint64_t>(reduce(counts, [](auto a, auto b) { return a + b; }))};
}

template <class Term>
Sums<Term> sum_pass(const Row& row, TileRange range, const Band& band, const Term& term,
                    Lookahead& ahead) {
  if constexpr (std::is_same_v<Term, MassTerm> || std::is_same_v<Term, DepthTerm>) {
    bool vanishes = true;
    for (const float value : term(value_of(band.lo))) vanishes = vanishes && value < 1;
    if (vanishes) return sum_tiles<true>(row, range, band, term, ahead);
  }
  return sum_tiles<false>(row, range, band, term, ahead);
}

// See `RoughMass`.
SAMEDRAW_PASS inline double rough_mass_pass(const Row row, TileRange range, const Band band,
                                            const Scale scale, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  double total = 0;
  for_tiles_in<false>(row, range, band, [&](const auto& tiles) {
    Floats sum{};
    tiles.for_each(tiles.bits, [&](int /*tile*/, const auto* values) {
      ahead.fetch_tile();
      std::array<Floats, 2> sums{};
#pragma GCC unroll 8
      for (int i = 0; i < kTileSize; i += 2 * kLanes) {
        const auto x = load_unordered(values + i);
        for (int n = 0; n < 2; ++n) {
          const Floats bits =
              fma(scale.gap(x[n]), splat(scale.slope * 0x1p23F), splat(127 * 0x1p23F));
          sums[n] += bits_as<Floats>(truncated(where(x[n] >= tiles.least, bits)));
        }
      }
      sum += sums[0] + sums[1];
    });
    total += reduce(sum, [](auto a, auto b) { return a + b; });
  });
  lookahead = ahead;
  return total;
}

SAMEDRAW_PASS inline Extent extent_pass(const Row row, TileRange range, const Band band) {
  Floats low = splat(kInfinity);
  Floats high = splat(-kInfinity);
  for_tiles_in<false>(row, range, band, [&](const auto& tiles) {
    tiles.for_each(tiles.bits, [&](int /*tile*/, const auto* values) {
      Floats tile_low = splat(kInfinity);
      Floats tile_high = splat(-kInfinity);
      for (int i = 0; i < kTileSize; i += 2 * kLanes) {
        for (const Floats x : load_unordered(values + i)) {
          // Setting all bits turns a logit below the band into a NaN, which `lane_min` ignores.
          tile_low = lane_min(bits_as<Floats>(bits_as<Ints>(x) | (x < tiles.least)), tile_low);
          tile_high = lane_max(x, tile_high);
        }
      }
      low = lane_min(tile_low, low);
      high = lane_max(tile_high >= tiles.least ? tile_high : high, high);
    });
  });
  return {lowest(low) + 0.0F, highest(high) + 0.0F};
}

SAMEDRAW_PASS inline int bitmap_pass(const Row row, const Band band, std::uint32_t* bitmap) {
  int count = 0;
  for_tiles_in<true>(row, {0, row.tiles()}, band, [&](const auto& tiles) {
    tiles.for_each(tiles.bits, [&](int tile, const auto* values) {
      for (int half = 0; half < kTileSize; half += 64) {
        const std::uint64_t bits = in_range(values + half, tiles.least, tiles.most);
        count += __builtin_popcountll(bits);
        const int word = (tile * kTileSize + half) / 32;
        // The bitmap ends with the row, which its last tile may not.
        if (32 * word < row.size) bitmap[word] = static_cast<std::uint32_t>(bits);
        if (32 * word + 32 < row.size) bitmap[word + 1] = static_cast<std::uint32_t>(bits >> 32);
      }
    });
  });
  return count;
}

SAMEDRAW_PASS inline int collect_pass(const Row row, const Band band, Key* keys, int room) {
  int count = 0;
  for_tiles_in<true>(row, {0, row.tiles()}, band, [&](const auto& tiles) {
    if (count > room) return;
    // First a bitmap of the tokens, and then one loop over its bits with no other branch: a loop
    // for each tile would be mispredicted once a tile.
    std::array<std::uint64_t, 2 * kTileGroup + 1> words;
    std::array<int, 2 * kTileGroup + 1> starts;
    int filled = 0;
    Key* next = keys + count;
    tiles.for_each(tiles.bits, [&](int tile, const auto* values) {
      for (int half = 0; half < kTileSize; half += 64) {
        const std::uint64_t bits = in_range(values + half, tiles.least, tiles.most);
        words[filled] = bits;
        starts[filled] = (tile - tiles.first) * kTileSize + half;
        filled += static_cast<int>(bits != 0);
        count += __builtin_popcountll(bits);
      }
    });
    if (count > room) return;
    words[filled] = 0;
    std::uint64_t bits = words[0];
    for (int word = 0; word < filled; ++next) {
      const int i = starts[word] + __builtin_ctzll(bits);
      *next = make_key(widen(tiles.values[i]), tiles.first * kTileSize + i);
      bits &= bits - 1;
      const auto done = static_cast<std::uint64_t>(bits == 0);
      bits |= words[word + 1] & (0 - done);
      word += static_cast<int>(done);
    }
  });
  return count;
}

}  // namespace samedraw::SAMEDRAW_ISA
