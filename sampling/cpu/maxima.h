// Finds the maxima of a row's tiles: in its first read, and again where edits have moved them.
#pragma once

#include "sampling/cpu/tiles.h"

namespace samedraw::SAMEDRAW_ISA {

// A prefetch past the end of an array is harmless, though pointer arithmetic may not go there.
SAMEDRAW_INLINE void fetch_after(const void* address, std::uintptr_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) + bytes));
}

// Calls f(tile, its values) for a range of tiles that are not yet in the cache.
template <class T, class F>
SAMEDRAW_INLINE void read_tiles(const T* values, TileRange range, F f) {
  // The hardware's prefetcher stops at each page. On Zen 5 half this distance is 12% slower, and
  // taking turns among several parts of the row is at least 25% slower.
  constexpr std::size_t kFetchAhead = 4096;
  for (int tile = range.begin; tile < range.end; ++tile) {
    const T* from = values + std::int64_t{tile} * kTileSize;
    for (std::size_t line = 0; line < kTileSize * sizeof(T); line += 64)
      fetch_after(from, kFetchAhead + line);
    f(tile, from);
  }
}

// The largest of a tile's values that is not NaN. vector(i) gives those from token i on.
template <class F>
SAMEDRAW_INLINE float max_as_floats(F vector) {
  Floats even = splat(-kInfinity);
  Floats odd = even;
#pragma GCC unroll 16
  for (int i = 0; i < kTileSize; i += 2 * kLanes) {
    even = lane_max(vector(i), even);
    odd = lane_max(vector(i + kLanes), odd);
  }
  return highest(lane_max(even, odd));
}

template <class T>
inline constexpr std::uint16_t kInfinityBits = std::is_same_v<T, BFloat16> ? 0x7f80 : 0x7c00;

// The same for the bits of 16-bit values, without widening them. The result may be NaN if a value
// is. As signed integers the non-negative floats rise with their value, and the negative ones fall.
template <class T, class F>
SAMEDRAW_INLINE float max_as_integers(F vector) {
  Shorts high = vector(0);
  Shorts low = high;
#pragma GCC unroll 16
  for (int i = 2 * kLanes; i < kTileSize; i += 2 * kLanes) {
    const Shorts v = vector(i);
    high = lane_max(v, high);
    low = lane_min(v, low);
  }
  // Flipping the low 15 bits of non-negative floats makes one unsigned minimum find the largest
  // value of either sign.
  const std::uint16_t code = lowest(bits_as<Halves>(high < 0 ? low : high ^ 0x7fff));
  return widen(static_cast<T>(code ^ (((code >> 15) - 1) & 0x7fff)));
}

// Writes the maxima of tiles of 16-bit values. Returns false, with nothing of use written, if there
// is a NaN.
template <class T>
SAMEDRAW_INLINE bool summarize_as_integers(const T* values, TileRange range, float* tile_max) {
  Shorts high{};
  Halves unsigned_high{};
  read_tiles(values, range, [&](int tile, const T* from) {
    Shorts tile_high = load_as<Shorts>(from);
    auto tile_unsigned_high = bits_as<Halves>(tile_high);
    tile_max[tile] = max_as_integers<T>([&](int i) {
      const auto v = load_as<Shorts>(from + i);
      if (i == 0) return v;
      tile_high = lane_max(v, tile_high);
      tile_unsigned_high = lane_max(bits_as<Halves>(v), tile_unsigned_high);
      return v;
    });
    high = lane_max(tile_high, high);
    unsigned_high = lane_max(tile_unsigned_high, unsigned_high);
  });
  const Shorts nan = (high > static_cast<std::int16_t>(kInfinityBits<T>)) |
                     (unsigned_high > static_cast<std::uint16_t>(kInfinityBits<T> | 0x8000));
  return bitmask(nan, nan) == 0;
}

// The largest `row.at` of a last tile that is not whole.
inline float max_of_last_tile(const Row& row) {
  float high = -kInfinity;
  for (int id = row.size / kTileSize * kTileSize; id < row.size; ++id)
    high = greater(high, row.at(id));
  return high;
}

// Writes the maxima of an unedited row's tiles, and returns how many NaNs they hold.
inline int summarize_tiles(const Row& row, TileRange range, float* tile_max) {
  const TileRange whole{range.begin, lesser(range.end, row.size / kTileSize)};
  int count = with_values(row, [&](const auto* values) {
    if constexpr (sizeof(*values) == 2) {
      if (summarize_as_integers(values, whole, tile_max)) return 0;
    }
    Ints nans{};
    read_tiles(values, whole, [&](int tile, const auto* from) {
      tile_max[tile] = max_as_floats([&](int i) {
        const Floats x = load(from + i);
        nans -= x != x;  // NOLINT(misc-redundant-expression)
        return x;
      });
    });
    return reduce(nans, [](auto a, auto b) { return a + b; });
  });
  if (whole.end < range.end) {
    for (int id = whole.end * kTileSize; id < row.size; ++id)
      count += __builtin_isnan(row.stored(id)) != 0 ? 1 : 0;
    tile_max[whole.end] = max_of_last_tile(row);
  }
  return count;
}

// The largest of a tile's values that have their bit and are not NaN.
template <class T>
SAMEDRAW_INLINE float max_among(const T* values, TileBits bits) {
  if constexpr (sizeof(T) == 2) {
    const Shorts none = Shorts{} + static_cast<std::int16_t>(kInfinityBits<T> | 0x8000);
    const float high = max_as_integers<T>(
        [&](int i) { return choose_lanes(bits, i, load_as<Shorts>(values + i), none); });
    if (__builtin_isnan(high) == 0) [[likely]]
      return high;
  }
  return max_as_floats(
      [&](int i) { return choose_lanes(bits, i, load(values + i), splat(-kInfinity)); });
}

// Whether one of a tile's values that have their bit is `x`, which is quicker to learn than their
// maximum.
SAMEDRAW_INLINE bool any_equals(const BFloat16* values, TileBits bits, float x) {
  const auto code = static_cast<std::int16_t>(bits_as<std::uint32_t>(x) >> 16);
  const auto equal = [=](int i) { return load_as<Shorts>(values + i) == code; };
  std::uint64_t found = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kTileSize; i += 4 * kLanes)
    found |= bitmask(equal(i), equal(i + 2 * kLanes)) & halves_of(bits)[i / 64] >> i % 64;
  return found != 0;
}

// A tile's maximum under `row.allowed` and a `row.repetition` above 1, from the unedited one.
template <class T>
SAMEDRAW_INLINE float masked_max_of(const Row& row, int tile, const T* values, float high) {
  constexpr std::size_t kFetchAhead = 512;
  const TileBits allowed = bits_of(row.allowed, tile, ~TileBits{});
  if (row.allowed != nullptr) {
    fetch_after(row.allowed + tile * kTileWords, kFetchAhead);
    if (!any(allowed)) return -kInfinity;
    if (any(~allowed)) high = max_among(values, allowed);
  }
  if (row.repeated == nullptr) return high;
  fetch_after(row.repeated + tile * kTileWords, kFetchAhead);
  // The maximum stays if an unrepeated token has it. Otherwise it gets the penalty.
  const TileBits unrepeated = allowed & ~bits_of(row.repeated, tile);
  // With 16 lanes and a long prompt, this branch costs more than it saves.
  if constexpr (std::is_same_v<T, BFloat16> && kLanes < 16) {
    if (any_equals(values, unrepeated, high)) return high;
  }
  return greater(max_among(values, unrepeated),
                 lesser(high / row.repetition, high * row.repetition));
}

// `summarize_tiles` for a row whose only edits are `allowed` and a `repetition` above 1, which also
// writes the maxima under those edits. That work fills the time in which the read waits for memory.
__attribute__((flatten)) inline int summarize_masked(const Row row, TileRange range,
                                                     float* tile_max, float* masked_max) {
  constexpr int kTilesAtOnce = 16;
  const Row raw{row.data, row.dtype, row.size};
  const int whole_tiles = row.size / kTileSize;
  int nans = 0;
  for (int begin = range.begin; begin < range.end; begin += kTilesAtOnce) {
    const int end = lesser(begin + kTilesAtOnce, range.end);
    nans += summarize_tiles(raw, {begin, end}, tile_max);
    with_values(row, [&](const auto* values) {
      for (int tile = begin; tile < lesser(end, whole_tiles); ++tile)
        masked_max[tile] =
            masked_max_of(row, tile, values + std::int64_t{tile} * kTileSize, tile_max[tile]);
    });
  }
  if (whole_tiles < range.end) masked_max[whole_tiles] = max_of_last_tile(row);
  return nans;
}

// The largest `row.at` of a tile. The repetition penalty is a rising function, so it is applied
// only to the largest value that gets it.
inline float edited_max(const Row& row, int tile) {
  const int begin = tile * kTileSize;
  if (begin + kTileSize > row.size) return max_of_last_tile(row);
  const TileBits allowed = bits_of(row.allowed, tile, ~TileBits{});
  const TileBits touched = allowed & bits_of(row.touched, tile);
  const TileBits repeated = allowed & ~touched & bits_of(row.repeated, tile);
  float high = with_values(row, [&](const auto* values) {
    const float unedited = max_among(values + begin, allowed & ~touched & ~repeated);
    if (row.repeated == nullptr) return unedited;
    return greater(unedited,
                   with_repetition_penalty(max_among(values + begin, repeated), row.repetition));
  });
  for_each_in_tile(touched, [&](int i) { high = greater(high, row.edited[begin + i]); });
  return high + 0.0F;  // as `clean` does
}

}  // namespace samedraw::SAMEDRAW_ISA
