// Reads logits in segments of 16 to a thread, with 16-byte loads, so that eight lanes read a tile.
// Fetching and decoding are separate steps, which lets a thread work while its loads are in flight.
#pragma once

#include <array>

#include "sampling/cuda/primitives/half.h"
#include "sampling/row/row.h"

namespace samedraw::cuda {

inline constexpr int kSegment = 16;
inline constexpr int kTileLanes = kTileSize / kSegment;
inline constexpr int kWarpTiles = kLanes / kTileLanes;
inline constexpr std::uint32_t kWholeSegment = (1U << kSegment) - 1;

using Segment = std::array<float, kSegment>;

// A segment as it is stored, in the first 8 or 16 words, with room for the extra vector that a
// misaligned one spans.
using Fetched = std::array<std::uint32_t, kSegment + 4>;

using Edge = std::array<std::uint32_t, kSegment>;

// One value at a time, for the segments at the row's ends.
SAMEDRAW_OUTLINE inline Edge read_edge(const void* data, DType dtype, int size, int id) {
  Edge words{};
  const std::uint32_t none = minus_infinities(dtype);
  if (dtype == DType::float32) {
    const auto* values = static_cast<const std::uint32_t*>(data) + id;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i) words[i] = id + i < size ? __ldg(values + i) : none;
  } else {
    const auto* values = static_cast<const std::uint16_t*>(data) + id;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i)
      words[i / 2] |= (id + i < size ? __ldg(values + i) : none & 0xffffU) << i % 2 * 16;
  }
  return words;
}

// Whether a row is "regular": it starts on a 16-byte boundary, and its size is a multiple of a
// segment.
SAMEDRAW_INLINE bool is_regular(const void* data, int size) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && size % kSegment == 0;
}

// The segments of one row. One that is not `kRegular` is read in aligned vectors all the same, and
// then shifted. No byte outside the row is touched.
template <bool kRegular>
class SegmentReader {
 public:
  SAMEDRAW_DEVICE SegmentReader(const void* data, DType dtype, int size)
      : data_(data),
        dtype_(dtype),
        size_(size),
        skew_(kRegular ? 0 : static_cast<int>(reinterpret_cast<std::uintptr_t>(data) % 16)) {}

  // Starts to read from token `id`, a multiple of 16. Past its end, a regular row repeats its last
  // segment, which takes fewer instructions than to skip the loads. ptxas may delay a read-only
  // load until its first use, so `kPinned` makes ordinary ones, which it keeps before a barrier.
  template <bool kPinned = false>
  SAMEDRAW_DEVICE void fetch(int id, Fetched& words) const {
    if (!kRegular && !is_interior(id)) return;
    const auto first = static_cast<unsigned>(kRegular ? lesser(id, size_ - kSegment) : id);
    const auto* vectors = reinterpret_cast<const uint4*>(static_cast<const char*>(data_) - skew_ +
                                                         first * (wide() ? 4U : 2U));
    const int count = (wide() ? 4 : 2) + static_cast<int>(skew_ != 0);
    SAMEDRAW_UNROLL
    for (int i = 0; i < (kRegular ? 4 : 5); ++i) {
      if (i >= count) continue;
      const uint4 vector = kPinned ? vectors[i] : __ldg(vectors + i);
      words[4 * i] = vector.x;
      words[4 * i + 1] = vector.y;
      words[4 * i + 2] = vector.z;
      words[4 * i + 3] = vector.w;
    }
  }

  // Leaves the segment at the start of `words`, with -inf for its tokens past the row's end. One
  // that lies wholly past the end is left as it is.
  SAMEDRAW_DEVICE void align(int id, Fetched& words) const {
    if (skew_ != 0) wide() ? shift<kSegment>(words) : shift<kSegment / 2>(words);
    if (kRegular || is_interior(id) || id >= size_) return;
    const Edge edge = read_edge(data_, dtype_, size_, id);
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i) words[i] = edge[i];
  }

  // The caller's values from aligned words, with NaN and -0 still there.
  [[nodiscard]] SAMEDRAW_DEVICE Segment decode(const Fetched& words) const {
    Segment x;
    if (dtype_ == DType::bfloat16) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) x[i] = unpack(DType::bfloat16, words[i / 2], i % 2);
    } else if (dtype_ == DType::float16) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) x[i] = unpack(DType::float16, words[i / 2], i % 2);
    } else {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) x[i] = bits_as<float>(words[i]);
    }
    return x;
  }

 private:
  [[nodiscard]] SAMEDRAW_DEVICE bool wide() const { return dtype_ == DType::float32; }

  // Whether all the vectors that hold the segment are inside the row.
  [[nodiscard]] SAMEDRAW_DEVICE bool is_interior(int id) const {
    const int margin = skew_ != 0 ? 8 : 0;
    return id >= margin && id <= size_ - kSegment - margin;
  }

  // Shifts the words down by the row's misalignment, in steps of 8, 4 and 2 bytes. A variable index
  // would move them out of registers.
  template <int kWords>
  SAMEDRAW_DEVICE void shift(Fetched& words) const {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kWords + 2; ++i) words[i] = (skew_ & 8) != 0 ? words[i + 2] : words[i];
    SAMEDRAW_UNROLL
    for (int i = 0; i < kWords + 1; ++i) words[i] = (skew_ & 4) != 0 ? words[i + 1] : words[i];
    if constexpr (kWords < kSegment) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kWords; ++i)
        words[i] = __funnelshift_r(words[i], words[i + 1], (skew_ & 2) * 8);
    }
  }

  const void* data_;
  DType dtype_;
  int size_;
  int skew_;
};

// The bits of a bitmap's word that stand for the segment at `id`.
SAMEDRAW_DEVICE std::uint32_t segment_bits(std::uint32_t word, int id) {
  return word >> (id & kSegment) & kWholeSegment;
}

// Calls action(index) for each set bit.
template <class F>
SAMEDRAW_DEVICE void for_each_bit(std::uint32_t bits, F action) {
  SAMEDRAW_NO_UNROLL
  for (; bits != 0; bits &= bits - 1) action(__ffs(static_cast<int>(bits)) - 1);
}

// x[index], by selection: a variable index would move the segment out of registers.
template <std::size_t N>
SAMEDRAW_DEVICE float pick(const std::array<float, N>& x, int index) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    std::array<float, N / 2> half;
    SAMEDRAW_UNROLL
    for (std::size_t i = 0; i < N / 2; ++i) {
      const float low = x[i];
      const float high = x[i + N / 2];
      half[i] = (index & N / 2) != 0 ? high : low;
    }
    return pick(half, index);
  }
}

// Combines a value over the lanes that hold one tile.
template <class T, class F>
SAMEDRAW_DEVICE T across_tile(T value, F combine) {
  SAMEDRAW_UNROLL
  for (int flip = 1; flip < kTileLanes; flip *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, flip));
  return value;
}

// The same for four values at once, in four shuffles. Lane n gets the result for values[n % 4].
template <class T, class F>
SAMEDRAW_DEVICE T across_tiles(const std::array<T, 4>& values, F combine) {
  const auto halve = [&](T even, T odd, int flip) {
    const bool is_odd = (lane_index() & flip) != 0;
    return combine(is_odd ? odd : even, __shfl_xor_sync(kAllLanes, is_odd ? even : odd, flip));
  };
  const T low = halve(values[0], values[1], 1);
  const T value = halve(low, halve(values[2], values[3], 1), 2);
  return combine(value, __shfl_xor_sync(kAllLanes, value, 4));
}

template <class T, class F>
SAMEDRAW_DEVICE T across_tiles(const std::array<T, 1>& values, F combine) {
  return across_tile(values[0], combine);
}

// The largest value but NaN, among the tokens that have their bit in `counted`.
SAMEDRAW_DEVICE float segment_maximum(const Segment& x, std::uint32_t counted) {
  float highest = -kInfinity;
  SAMEDRAW_UNROLL
  for (int i = 0; i < kSegment; ++i) {
    if ((counted >> i & 1) != 0) highest = raised_to(highest, x[i]);
  }
  return highest;
}

SAMEDRAW_DEVICE float tile_maximum(const Segment& x, std::uint32_t counted) {
  return clean(
      across_tile(segment_maximum(x, counted), [](float a, float b) { return fmaxf(a, b); }));
}

}  // namespace samedraw::cuda
