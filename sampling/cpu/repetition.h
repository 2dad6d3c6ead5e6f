// The tiles' maxima under the repetition penalty of a prompt, from one more pass over a row that is
// still in the cache.
#pragma once

#include "sampling/cpu/tiles.h"

namespace samedraw::SAMEDRAW_ISA {

using TileBits = std::array<std::uint16_t, kTileSize / 16>;

// Not 0 in the lanes of the tokens from `first` that have their bit.
SAMEDRAW_INLINE Halves lanes_in(const TileBits& bitmap, int first) {
  Halves lanes{};
  for (int i = 0; i < 2 * kLanes; ++i) lanes[i] = i;
  Halves bits = Halves{} + static_cast<std::uint16_t>(bitmap[first / 16] >> first % 16);
  if constexpr (kLanes == 16) bits = lanes < 16 ? bits : Halves{} + bitmap[first / 16 + 1];
  return bits & (Halves{} + 1) << lanes % 16;
}

// Whether a token with its bit has the code of `x`. That is rare, and quicker to learn than the
// maximum of the others.
SAMEDRAW_INLINE bool any_equals(const BFloat16* values, const TileBits& bitmap, float x) {
  const auto code = static_cast<std::uint16_t>(bits_as<std::uint32_t>(x) >> 16);
  Halves found{};
#pragma GCC unroll 16
  for (int i = 0; i < kTileSize; i += 2 * kLanes)
    found |= bits_as<Halves>(load_as<Halves>(values + i) == code) & lanes_in(bitmap, i);
  return lowest(~found) != UINT16_MAX;
}

// The largest of a tile's values that lack their bit in `left_out`. It may be NaN if one of those
// is, or if there is none.
template <class T>
SAMEDRAW_INLINE float max_without(const T* values, const TileBits& left_out) {
  if constexpr (sizeof(T) == 2) {
    // Flipping the sign, and a negative value's other bits, makes the codes rise with the values.
    Halves high{};
#pragma GCC unroll 16
    for (int i = 0; i < kTileSize; i += 2 * kLanes) {
      const auto v = load_as<Shorts>(values + i);
      const Halves code = bits_as<Halves>(v) ^ (bits_as<Halves>(v >> 15) | 0x8000);
      high = lane_max(code & bits_as<Halves>(lanes_in(left_out, i) == 0), high);
    }
    const std::uint16_t flipped = lowest(~high);
    return widen(static_cast<T>(flipped >= 0x8000 ? flipped : flipped ^ 0x7fff));
  } else {
    const Words lane_bits = (Words{} + 1) << lane_numbers();
    Floats high = splat(-kInfinity);
#pragma GCC unroll 16
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Words bits = Words{} + static_cast<std::uint32_t>(left_out[i / 16] >> i % 16);
      // Setting all bits makes a NaN, which `lane_max` ignores.
      high = lane_max(bits_as<Floats>(load_as<Ints>(values + i) | ((bits & lane_bits) != 0)), high);
    }
    return highest(high);
  }
}

// Updates the maxima that are not stale, for a `row.repetition` above 1. Such a maximum is that of
// a token that no edit has touched. It stays, unless only repeated tokens reach it.
inline void lower_repeated_maxima(const Row& row, std::uint32_t* stale, float* tile_max) {
  const int whole_tiles = row.size / kTileSize;
  if (whole_tiles < row.tiles()) stale[whole_tiles] = 1;
  with_values(row, [&, row]<class T>(const T* values) {
    for (int tile = 0; tile < whole_tiles; ++tile) {
      if (!has_bits(row.repeated, tile)) continue;
      const int begin = tile * kTileSize;
      auto left_out = load_as<TileBits>(row.repeated + tile * kTileWords);
      if constexpr (std::is_same_v<T, BFloat16>) {
        if (!any_equals(values + begin, left_out, tile_max[tile])) continue;
      }
      if (row.touched != nullptr) {
        const auto touched = load_as<TileBits>(row.touched + tile * kTileWords);
        for (std::size_t i = 0; i < left_out.size(); ++i) left_out[i] |= touched[i];
      }
      float others = max_without(values + begin, left_out);
      if (others == tile_max[tile]) continue;
      if (__builtin_isnan(others) != 0) stale[tile] = 1;
      for_each_in_tile(row.touched, tile,
                       [&](int i) { others = greater(others, row.edited[begin + i]); });
      tile_max[tile] =
          clean(greater(others, with_repetition_penalty(tile_max[tile], row.repetition)));
    }
  });
}

}  // namespace samedraw::SAMEDRAW_ISA
