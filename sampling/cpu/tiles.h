// Reads a row tile by tile: the tiles' maxima, and the tiles that hold part of a band.
#pragma once

#include <array>

#include "sampling/cpu/kernels.h"
#include "sampling/cpu/simd.h"

namespace samedraw::SAMEDRAW_ISA {

using TileBuffer = std::array<float, kTileSize>;

// Tiles [begin, end). `begin` is a multiple of kTileGroup.
struct TileRange {
  int begin;
  int end;
};

// Calls f with the row's own values, typed.
template <class F>
SAMEDRAW_INLINE auto with_values(const Row& row, F f) {
  if (row.dtype == DType::bfloat16) return f(static_cast<const BFloat16*>(row.data));
  if (row.dtype == DType::float16) return f(static_cast<const Float16*>(row.data));
  return f(static_cast<const float*>(row.data));
}

template <class F>
SAMEDRAW_INLINE void for_each_bit(std::uint64_t bits, int base, F f) {
  for (; bits != 0; bits &= bits - 1) f(base + __builtin_ctzll(bits));
}

// Bit i says whether least <= values[i] <= most, for 64 values.
template <class T>
SAMEDRAW_INLINE std::uint64_t in_range(const T* values, float least, float most) {
  std::uint64_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < 64; i += kLanes) {
    const Floats x = load(values + i);
    bits |= bitmask((x >= least) & (x <= most)) << i;
  }
  return bits;
}

// The same without widening. Flipping a negative value's low 15 bits makes the values rise as
// signed integers, with -0 at -1 and the NaNs beyond the infinities.
SAMEDRAW_INLINE std::uint64_t in_range(const BFloat16* values, float least, float most) {
  const int up = static_cast<int>((ordinal(least) + 0xffff) >> 16) - 0x8000;
  const int down = static_cast<int>(ordinal(most) >> 16) - 0x8000;
  const auto low = static_cast<std::int16_t>(up - static_cast<int>(up <= 0));
  const auto high = static_cast<std::int16_t>(down - static_cast<int>(down < 0));
  const auto outside = [=](int i) {
    const auto v = load_as<Shorts>(values + i);
    const Shorts rising = v ^ (v >> 15 & 0x7fff);
    return (rising < low) | (rising > high);
  };
  std::uint64_t bits = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 64; i += 4 * kLanes)
    bits |= bitmask(outside(i), outside(i + 2 * kLanes)) << i;
  return ~bits;
}

SAMEDRAW_INLINE TileBits bits_of(const std::uint32_t* bitmap, int tile,
                                 TileBits if_null = TileBits{}) {
  return bitmap == nullptr ? if_null : load_as<TileBits>(bitmap + tile * kTileWords);
}

SAMEDRAW_INLINE std::array<std::uint64_t, 2> halves_of(TileBits bits) {
  return bits_as<std::array<std::uint64_t, 2>>(bits);
}

SAMEDRAW_INLINE bool any(TileBits bits) { return (halves_of(bits)[0] | halves_of(bits)[1]) != 0; }

// Calls f(its place in the tile) for each token that has its bit.
template <class F>
SAMEDRAW_INLINE void for_each_in_tile(TileBits bits, F f) {
  for_each_bit(halves_of(bits)[0], 0, f);
  for_each_bit(halves_of(bits)[1], 64, f);
}

// Whether the tile is whole and unedited, so that it can be read where it is.
SAMEDRAW_INLINE bool is_plain(const Row& row, int tile) {
  return (tile + 1) * kTileSize <= row.size &&
         !any(bits_of(row.touched, tile) | bits_of(row.repeated, tile) |
              ~bits_of(row.allowed, tile, ~TileBits{}));
}

// Gives the repetition penalty to the tokens of a tile that are in `row.repeated`.
SAMEDRAW_INLINE void penalise_tile(const Row& row, int tile, float* out) {
  constexpr int kFewTokens = 64 / kLanes * 2;
  const float penalty = row.repetition;
  const TileBits bits = bits_of(row.repeated, tile);
  if (__builtin_popcountll(halves_of(bits)[0]) + __builtin_popcountll(halves_of(bits)[1]) <
      kFewTokens)
    return for_each_in_tile(bits,
                            [=](int i) { out[i] = with_repetition_penalty(out[i], penalty); });
#pragma GCC unroll 16
  for (int i = 0; i < kTileSize; i += kLanes) {
    const Floats x = load(out + i);
    store(out + i, choose_lanes(bits, i, x > 0 ? x / penalty : x * penalty, x));
  }
}

// Writes `row.at` of a tile, except that NaN and -0 may stay. Past the row's end it is -inf.
__attribute__((noinline)) inline void open_tile(const Row& row, int tile, TileBuffer& buffer) {
  const int begin = tile * kTileSize;
  float* out = buffer.data();
  if (begin + kTileSize > row.size) {
    for (int i = 0; i < kTileSize; ++i)
      out[i] = begin + i < row.size ? row.at(begin + i) : -kInfinity;
    return;
  }
  with_values(row, [&](const auto* values) {
    for (int i = 0; i < kTileSize; i += kLanes) store(out + i, load(values + begin + i));
  });
  if (row.repeated != nullptr) penalise_tile(row, tile, out);
  for_each_in_tile(bits_of(row.touched, tile),
                   [=, edited = row.edited](int i) { out[i] = edited[begin + i]; });
  if (row.allowed == nullptr) return;
  const TileBits allowed = bits_of(row.allowed, tile);
#pragma GCC unroll 16
  for (int i = 0; i < kTileSize; i += kLanes)
    store(out + i, choose_lanes(allowed, i, load(out + i), splat(-kInfinity)));
}

// Writes `row.at` of every token.
inline void write_tiles(const Row& row, float* dense) {
  const int whole_tiles = row.size / kTileSize;
  alignas(Floats) TileBuffer buffer;
  for (int tile = 0; tile < whole_tiles; ++tile, dense += kTileSize) {
    open_tile(row, tile, buffer);
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Floats x = load(buffer.data() + i);
      store(dense + i, x > -kInfinity ? x + 0.0F : splat(-kInfinity));  // as `clean` does
    }
  }
  for (int id = whole_tiles * kTileSize; id < row.size; ++id) *dense++ = row.at(id);
}

// The tiles whose maximum is in this range.
struct Layer {
  float least;
  float most;
};

inline int count_tiles(const Row& row, const Layer layer) {
  int count = 0;
  for (int tile = 0, tiles = row.tiles(); tile < tiles; ++tile) {
    const float x = row.tile_max[tile];
    count += static_cast<int>(x >= layer.least) & static_cast<int>(x <= layer.most);
  }
  return count;
}

// A bit for each of the kTileGroup tiles from `group` that is in `layer` and before `end`.
SAMEDRAW_INLINE std::uint64_t tiles_in(const Row& row, int group, int end, Layer layer) {
  const int excess = greater(group + kTileGroup - end, 0);
  return in_range(row.tile_max + group, layer.least, layer.most) & ~std::uint64_t{0} >> excess;
}

// Like `open_tile`, with -inf for the tokens above `band`, and for those that tie with its lowest
// logit but are outside it.
__attribute__((noinline)) inline void open_band(const Row& row, int tile, const Band& band,
                                                TileBuffer& buffer) {
  open_tile(row, tile, buffer);
  const float lo = value_of(band.lo);
  const float hi = value_of(band.hi);
  Words ids = lane_numbers() + static_cast<std::uint32_t>(tile * kTileSize);
  for (int i = 0; i < kTileSize; i += kLanes, ids += kLanes) {
    const Floats x = load(buffer.data() + i);
    const Ints out = (x > hi) | ((x == hi) & (ids < static_cast<std::uint32_t>(id_of(band.hi)))) |
                     ((x == lo) & (ids > static_cast<std::uint32_t>(id_of(band.lo))));
    store(buffer.data() + i, out != 0 ? splat(-kInfinity) : x);
  }
}

// Up to kTileGroup tiles whose tokens of some band are exactly those with least <= value <= most.
template <class T>
struct Tiles {
  int first;
  std::uint64_t bits;  // bit i is tile first + i
  const T* values;     // of tile `first`
  float least;
  float most;

  // Calls f(tile, its values) for each bit of `chosen`.
  template <class F>
  SAMEDRAW_INLINE void for_each(std::uint64_t chosen, F f) const {
    for_each_bit(chosen, 0, [&](int i) { f(first + i, values + std::int64_t{i} * kTileSize); });
  }
};

// Calls f(Tiles) for all the tiles that may hold tokens of `band`. With `kTestsMost` f tests values
// against `most` as well as `least`; otherwise those above the band are masked for it. Unedited
// tiles are passed in groups, straight from the row, and the others one by one as copies.
template <bool kTestsMost, class F>
SAMEDRAW_INLINE void for_tiles_in(const Row& row, TileRange range, const Band& band, F f) {
  const float lo = value_of(band.lo);
  const float hi = value_of(band.hi);
  // Tokens that tie with an end of the band are in or out by id. These are the tiles where that
  // changes, so `least` and `most` differ before and after them.
  const auto last_ties = static_cast<int>(static_cast<std::uint32_t>(id_of(band.lo)) / kTileSize);
  const auto first_ties =
      id_of(band.hi) == 0
          ? -1
          : static_cast<int>(static_cast<std::uint32_t>(id_of(band.hi)) / kTileSize);
  alignas(Floats) TileBuffer buffer;
  for (int begin = range.begin; begin < range.end;) {
    const int group = begin / kTileGroup * kTileGroup;
    int end = lesser(group + kTileGroup, range.end);
    bool has_ties = false;
    for (const int ties : {last_ties, first_ties}) {
      if (ties >= begin) end = lesser(end, ties == begin ? ties + 1 : ties);
      has_ties = has_ties || ties == begin;
    }
    const float least = begin > last_ties ? from_ordinal(ordinal(lo) + 1) : lo;
    const float most = begin < first_ties ? from_ordinal(ordinal(hi) - 1) : hi;
    const std::uint64_t open =
        tiles_in(row, group, end, {least, kInfinity}) & ~std::uint64_t{0} << (begin - group);
    begin = end;
    if (open == 0) continue;

    std::uint64_t cut = has_ties ? open : 0;
    if (!kTestsMost) cut |= ~tiles_in(row, group, end, {-kInfinity, most});
    std::uint64_t copied = open & cut;
    if (row.is_edited() || end * kTileSize > row.size) {
      for_each_bit(open, 0,
                   [&](int i) { copied |= std::uint64_t{!is_plain(row, group + i)} << i; });
    }
    with_values(row, [&]<class T>(const T* values) {
      f(Tiles<T>{group, open & ~copied, values + std::int64_t{group} * kTileSize, least, most});
    });
    for_each_bit(copied, 0, [&](int i) {
      (cut >> i & 1) != 0 ? open_band(row, group + i, band, buffer)
                          : open_tile(row, group + i, buffer);
      f(Tiles<float>{group + i, 1, buffer.data(), least, most});
    });
  }
}

}  // namespace samedraw::SAMEDRAW_ISA
