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

// Bit i says whether test(values[i]) holds, for 64 values.
template <class T, class Test>
SAMEDRAW_INLINE std::uint64_t test_64(const T* values, Test test) {
  std::uint64_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < 64; i += kLanes) bits |= bitmask(test(load(values + i))) << i;
  return bits;
}

SAMEDRAW_INLINE std::uint64_t bits_at(const std::uint32_t* bitmap, int id) {
  return load_as<std::uint64_t>(bitmap + id / 32);
}

// Whether a tile has a bit in a bitmap, which may be null.
SAMEDRAW_INLINE bool has_bits(const std::uint32_t* bitmap, int tile) {
  const int id = tile * kTileSize;
  return bitmap != nullptr && (bits_at(bitmap, id) | bits_at(bitmap, id + 64)) != 0;
}

// Calls f(its place in the tile) for each token that has its bit.
template <class F>
SAMEDRAW_INLINE void for_each_in_tile(const std::uint32_t* bitmap, int tile, F f) {
  if (bitmap == nullptr) return;
  for (int half = 0; half < kTileSize; half += 64)
    for_each_bit(bits_at(bitmap, tile * kTileSize + half), half, f);
}

// Whether the tile is whole and unedited, so that it can be read where it is.
SAMEDRAW_INLINE bool is_plain(const Row& row, int tile) {
  const int id = tile * kTileSize;
  return id + kTileSize <= row.size && !has_bits(row.touched, tile) &&
         !has_bits(row.repeated, tile) &&
         (row.allowed == nullptr ||
          ~(bits_at(row.allowed, id) & bits_at(row.allowed, id + 64)) == 0);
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
  for_each_in_tile(row.repeated, tile, [out, penalty = row.repetition](int i) {
    out[i] = with_repetition_penalty(out[i], penalty);
  });
  for_each_in_tile(row.touched, tile,
                   [=, edited = row.edited](int i) { out[i] = edited[begin + i]; });
  if (row.allowed != nullptr) {
    const Words lane_bits = (Words{} + 1) << lane_numbers();
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Words word = Words{} + (row.allowed[(begin + i) / 32] >> (i % 32));
      store(out + i, (word & lane_bits) == 0 ? splat(-kInfinity) : load(out + i));
    }
  }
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

// Calls f(tile, its values) for a range of tiles. One stream of loads cannot keep memory busy, so
// this takes turns among several parts of the range.
template <class T, class F>
SAMEDRAW_INLINE void stream_tiles(const T* values, TileRange range, F f) {
  constexpr int kStreams = 6;
  constexpr std::uintptr_t kFetchAhead = 512;
  // An odd length keeps the streams in different sets of the cache.
  const int length = divide_up(range.end - range.begin, kStreams) | 1;
  for (int first = range.begin; first < range.begin + length; ++first) {
    for (int tile = first; tile < range.end; tile += length) {
      const T* from = values + std::int64_t{tile} * kTileSize;
      // The hardware's prefetcher stops at each page. A prefetch past the row's end is harmless.
      for (std::size_t line = 0; line < kTileSize * sizeof(T); line += 64) {
        const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + kFetchAhead + line;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the row
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
      }
      f(tile, from);
    }
  }
}

// A tile's largest value that is not NaN. Adds the NaNs to `nans`' lanes.
template <class T>
SAMEDRAW_INLINE float max_as_floats(const T* values, Ints& nans) {
  Floats even = splat(-kInfinity);
  Floats odd = even;
#pragma GCC unroll 16
  for (int i = 0; i < kTileSize; i += 2 * kLanes) {
    const Floats a = load(values + i);
    const Floats b = load(values + i + kLanes);
    even = lane_max(a, even);
    odd = lane_max(b, odd);
    nans -= (a != a) + (b != b);  // NOLINT(misc-redundant-expression)
  }
  return highest(lane_max(even, odd));
}

// Finds 16-bit maxima without widening. Returns false, with nothing of use written, if there is a
// NaN. As signed integers the non-negative floats rise with their value, and the negative ones
// fall.
template <class T>
SAMEDRAW_INLINE bool max_as_integers(const T* values, TileRange range, float* tile_max) {
  constexpr std::uint16_t kInfinityBits = std::is_same_v<T, BFloat16> ? 0x7f80 : 0x7c00;
  Shorts row_high{};
  Halves row_unsigned_high{};
  stream_tiles(values, range, [&](int tile, const T* from) {
    auto high = load_as<Shorts>(from);
    Shorts low = high;
    auto unsigned_high = bits_as<Halves>(high);
#pragma GCC unroll 16
    for (int i = 2 * kLanes; i < kTileSize; i += 2 * kLanes) {
      const auto v = load_as<Shorts>(from + i);
      high = lane_max(v, high);
      low = lane_min(v, low);
      unsigned_high = lane_max(bits_as<Halves>(v), unsigned_high);
    }
    row_high = lane_max(high, row_high);
    row_unsigned_high = lane_max(unsigned_high, row_unsigned_high);
    // Flipping the low 15 bits of non-negative floats makes one unsigned minimum find the largest
    // value of either sign.
    const std::uint16_t code = lowest(bits_as<Halves>(high < 0 ? low : high ^ 0x7fff));
    tile_max[tile] = widen(static_cast<T>(code ^ (((code >> 15) - 1) & 0x7fff)));
  });
  const Shorts nan = (row_high > static_cast<std::int16_t>(kInfinityBits)) |
                     (row_unsigned_high > static_cast<std::uint16_t>(kInfinityBits | 0x8000));
  return lowest(bits_as<Halves>(~nan)) != 0;
}

// Writes the maxima of an unedited row's tiles, and returns how many NaNs they hold.
inline int summarize_tiles(const Row& row, TileRange range, float* tile_max) {
  const TileRange whole{range.begin, lesser(range.end, row.size / kTileSize)};
  int count = with_values(row, [&](const auto* values) {
    if constexpr (sizeof(*values) == 2) {
      if (max_as_integers(values, whole, tile_max)) return 0;
    }
    Ints nans{};
    stream_tiles(values, whole,
                 [&](int tile, const auto* from) { tile_max[tile] = max_as_floats(from, nans); });
    return reduce(nans, [](auto a, auto b) { return a + b; });
  });
  if (whole.end < range.end) {
    float top = -kInfinity;
    for (int id = whole.end * kTileSize; id < row.size; ++id) {
      count += __builtin_isnan(row.stored(id)) != 0 ? 1 : 0;
      top = greater(top, row.at(id));
    }
    tile_max[whole.end] = top;
  }
  return count;
}

inline float edited_max(const Row& row, int tile) {
  if (row.allowed != nullptr && !has_bits(row.allowed, tile)) return -kInfinity;
  alignas(Floats) TileBuffer buffer;
  open_tile(row, tile, buffer);
  Ints nans{};
  return max_as_floats(buffer.data(), nans);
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

// A bit for each of the kTileGroup tiles from `group` whose maximum passes `test`.
template <class Test>
SAMEDRAW_INLINE std::uint64_t tiles_where(const Row& row, TileRange range, int group, Test test) {
  const int excess = greater(group + kTileGroup - range.end, 0);
  return test_64(row.tile_max + group, test) & ~std::uint64_t{0} >> excess;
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
        tiles_where(row, {group, end}, group, [=](Floats v) { return v >= least; }) &
        ~std::uint64_t{0} << (begin - group);
    begin = end;
    if (open == 0) continue;

    std::uint64_t cut = has_ties ? open : 0;
    if (!kTestsMost) cut |= test_64(row.tile_max + group, [=](Floats v) { return v > most; });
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
