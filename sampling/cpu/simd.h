// Vectors of SAMEDRAW_LANES floats, in namespace SAMEDRAW_ISA. The build defines both, once per
// instruction set. Intrinsics appear only where the compilers' vector extensions have no spelling.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "sampling/row/arithmetic.h"
#include "sampling/row/row.h"

#if defined(__AVX512F__) && SAMEDRAW_LANES == 16
#define SAMEDRAW_AVX512
#elif defined(__AVX2__) && SAMEDRAW_LANES == 8
#define SAMEDRAW_AVX2
#elif defined(SAMEDRAW_USE_NEON)
#define SAMEDRAW_NEON
#endif

#if defined(SAMEDRAW_AVX512) || defined(SAMEDRAW_AVX2)
#include <immintrin.h>
#elif defined(SAMEDRAW_NEON)
#include <arm_neon.h>
#endif

namespace samedraw::SAMEDRAW_ISA {

inline constexpr int kLanes = SAMEDRAW_LANES;

using Floats = float __attribute__((vector_size(4 * SAMEDRAW_LANES)));
using Ints = std::int32_t __attribute__((vector_size(4 * SAMEDRAW_LANES)));
using Words = std::uint32_t __attribute__((vector_size(4 * SAMEDRAW_LANES)));
// Half as many lanes.
using Longs = std::uint64_t __attribute__((vector_size(4 * SAMEDRAW_LANES)));
// Twice as many lanes.
using Shorts = std::int16_t __attribute__((vector_size(4 * SAMEDRAW_LANES)));
using Halves = std::uint16_t __attribute__((vector_size(4 * SAMEDRAW_LANES)));

// A tile's words of a bitmap.
using TileBits = std::uint32_t __attribute__((vector_size(4 * kTileWords)));

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <class V>
SAMEDRAW_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
SAMEDRAW_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

SAMEDRAW_INLINE Floats splat(float x) { return x - Floats{}; }

SAMEDRAW_INLINE Words lane_numbers() {
  Words v{};
  for (int i = 0; i < kLanes; ++i) v[i] = i;
  return v;
}

// These return `b` where `a` is NaN.
template <class V>
SAMEDRAW_INLINE V lane_max(V a, V b) {
#if defined(SAMEDRAW_AVX512)  // GCC would compare and blend
  if constexpr (std::is_same_v<V, Floats>) return _mm512_max_ps(a, b);
#elif defined(SAMEDRAW_AVX2)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
SAMEDRAW_INLINE V lane_min(V a, V b) {
#if defined(SAMEDRAW_AVX512)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_min_ps(a, b);
#elif defined(SAMEDRAW_AVX2)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}

SAMEDRAW_INLINE Floats where(Ints mask, Floats v) {
  return bits_as<Floats>(bits_as<Ints>(v) & mask);
}

SAMEDRAW_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(SAMEDRAW_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SAMEDRAW_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SAMEDRAW_NEON)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// The 64-bit product of each lane's low 32 bits and `b`.
SAMEDRAW_INLINE Longs low_words_times(Longs a, std::uint32_t b) {
#if defined(SAMEDRAW_AVX512)
  return bits_as<Longs>(_mm512_maskz_mul_epu32(0xff, bits_as<__m512i>(a), _mm512_set1_epi64(b)));
#elif defined(SAMEDRAW_AVX2)
  return bits_as<Longs>(_mm256_mul_epu32(bits_as<__m256i>(a), _mm256_set1_epi64x(b)));
#elif defined(SAMEDRAW_NEON)
  return bits_as<Longs>(vmull_n_u32(vmovn_u64(bits_as<uint64x2_t>(a)), b));
#else
  return (a & UINT32_MAX) * b;
#endif
}

// Bit i is set if lane i of a comparison holds.
SAMEDRAW_INLINE std::uint64_t bitmask(Ints mask) {
#if defined(SAMEDRAW_AVX512)
  return _mm512_movepi32_mask(bits_as<__m512i>(mask));
#elif defined(SAMEDRAW_AVX2)
  return static_cast<unsigned>(_mm256_movemask_ps(bits_as<__m256>(mask)));
#elif defined(SAMEDRAW_NEON)
  return vaddvq_u32(bits_as<Words>(mask) & Words{1, 2, 4, 8});
#else
  std::uint64_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= std::uint64_t{mask[i] & 1U} << i;
  return bits;
#endif
}

// The same for two comparisons of 16-bit lanes, one after the other.
SAMEDRAW_INLINE std::uint64_t bitmask(Shorts first, Shorts second) {
#if defined(SAMEDRAW_AVX512)
  return _mm512_movepi16_mask(bits_as<__m512i>(first)) |
         std::uint64_t{_mm512_movepi16_mask(bits_as<__m512i>(second))} << 32;
#elif defined(SAMEDRAW_AVX2)
  const __m256i bytes = _mm256_packs_epi16(bits_as<__m256i>(first), bits_as<__m256i>(second));
  return static_cast<unsigned>(_mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, 0xd8)));
#elif defined(SAMEDRAW_NEON)
  constexpr Halves kBits = {1, 2, 4, 8, 16, 32, 64, 128};
  return vaddvq_u16((bits_as<Halves>(first) & kBits) | (bits_as<Halves>(second) & kBits << 8));
#else
  std::uint64_t bits = 0;
  for (int i = 0; i < 2 * kLanes; ++i)
    bits |= (std::uint64_t{first[i] & 1U} | std::uint64_t{second[i] & 1U} << 2 * kLanes) << i;
  return bits;
#endif
}

// Lane i is from `if_set` if the tile's token `first` + i has its bit.
SAMEDRAW_INLINE Floats choose_lanes(TileBits bits, int first, Floats if_set, Floats otherwise) {
#if defined(SAMEDRAW_AVX512)
  return _mm512_mask_blend_ps(bits[first / 32] >> first % 32, otherwise, if_set);
#else
  const Words lane_bits = (Words{} + (1U << first % 32)) << lane_numbers();
  return (bits[first / 32] & lane_bits) == 0 ? otherwise : if_set;
#endif
}

SAMEDRAW_INLINE Shorts choose_lanes(TileBits bits, int first, Shorts if_set, Shorts otherwise) {
#if defined(SAMEDRAW_AVX512)
  return bits_as<Shorts>(_mm512_mask_blend_epi16(bits[first / 32], bits_as<__m512i>(otherwise),
                                                 bits_as<__m512i>(if_set)));
#else
  Halves lane_bits{};
  Halves copies{};
#pragma GCC unroll 32
  for (int i = 0; i < 2 * kLanes; ++i) {
    lane_bits[i] = 1 << (first + i) % 16;
    copies[i] = bits_as<std::array<std::uint16_t, kTileSize / 16> >(bits)[(first + i) / 16];
  }
#if defined(SAMEDRAW_AVX2)  // GCC would move each half through a scalar register
  copies = bits_as<Halves>(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(bits_as<__m128i>(bits)),
      _mm256_set1_epi16(static_cast<std::int16_t>(0x0100 + first / 16 * 0x0202))));
#endif
  return (copies & lane_bits) == 0 ? otherwise : if_set;
#endif
}

SAMEDRAW_INLINE Floats load(const float* from) { return load_as<Floats>(from); }

SAMEDRAW_INLINE Floats load(const BFloat16* from) {
#if defined(SAMEDRAW_AVX512)
  const auto wide = bits_as<Words>(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
#elif defined(SAMEDRAW_AVX2)
  const auto wide = bits_as<Words>(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
#else
  using Narrow = std::uint16_t __attribute__((vector_size(2 * SAMEDRAW_LANES)));
  const auto wide = __builtin_convertvector(load_as<Narrow>(from), Words);
#endif
  return bits_as<Floats>(wide << 16);
}

SAMEDRAW_INLINE Floats load(const Float16* from) {
#if defined(SAMEDRAW_AVX512)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(SAMEDRAW_AVX2)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(SAMEDRAW_NEON)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  Floats v{};
  for (int i = 0; i < kLanes; ++i) v[i] = from_float16(load_as<std::uint16_t>(from + i));
  return v;
#endif
}

// Twice as many values, in any order.
template <class T>
SAMEDRAW_INLINE std::array<Floats, 2> load_unordered(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto pairs = load_as<Words>(from);
    return {bits_as<Floats>(pairs << 16), bits_as<Floats>(pairs & 0xffff0000U)};
  } else {
    return {load(from), load(from + kLanes)};
  }
}

SAMEDRAW_INLINE float widen(float x) { return x; }
SAMEDRAW_INLINE float widen(BFloat16 x) { return from_bfloat16(static_cast<std::uint16_t>(x)); }
SAMEDRAW_INLINE float widen(Float16 x) { return from_float16(static_cast<std::uint16_t>(x)); }

// Combines a vector's lanes, half against half, down to 16 bytes.
template <class V, class F>
SAMEDRAW_INLINE auto fold(V v, F combine) {
  if constexpr (sizeof(V) == 16) {
    return v;
  } else {
    constexpr int kHalf = sizeof(V) / sizeof(v[0]) / 2;
    return fold(
        [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
          return combine(__builtin_shufflevector(v, v, kLane...),
                         __builtin_shufflevector(v, v, (kHalf + kLane)...));
        }(std::make_integer_sequence<int, kHalf>{}),
        combine);
  }
}

// For 32-bit lanes.
template <class V, class F>
SAMEDRAW_INLINE auto reduce(V v, F combine) {
  auto four = fold(v, combine);
  four = combine(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return combine(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
}

SAMEDRAW_INLINE float highest(Floats v) {
  return reduce(v, [](auto a, auto b) { return lane_max(a, b); });
}

SAMEDRAW_INLINE float lowest(Floats v) {
  return reduce(v, [](auto a, auto b) { return lane_min(a, b); });
}

SAMEDRAW_INLINE std::uint16_t lowest(Halves v) {
  const auto eight = fold(v, [](auto a, auto b) { return lane_min(a, b); });
#if defined(SAMEDRAW_AVX512) || defined(SAMEDRAW_AVX2)
  return _mm_cvtsi128_si32(_mm_minpos_epu16(bits_as<__m128i>(eight)));
#else
  std::uint16_t least = eight[0];
  for (int i = 1; i < 8; ++i) least = lesser<std::uint16_t>(least, eight[i]);
  return least;
#endif
}

// The least of the lanes' top 16 bits.
SAMEDRAW_INLINE std::uint16_t lowest_high_half(Words v) {
  return lowest(bits_as<Halves>(v | 0xffffU));
}

// An exact sum of 32-bit lanes, in 64-bit ones.
class WideSum {
 public:
  SAMEDRAW_INLINE void add(Words v) {
    pairs_ += bits_as<Longs>(v);
    odd_ += bits_as<Longs>(v) >> 32;
  }

  [[nodiscard]] SAMEDRAW_INLINE std::uint64_t total() const {
    std::uint64_t total = 0;
    for (int i = 0; i < kLanes / 2; ++i) total += pairs_[i] - (odd_[i] << 32) + odd_[i];
    return total;
  }

 private:
  Longs pairs_{};  // even + odd * 2^32, modulo 2^64
  Longs odd_{};
};

}  // namespace samedraw::SAMEDRAW_ISA

namespace samedraw {

template <>
struct Lanes<SAMEDRAW_ISA::Floats> {
  using Floats = SAMEDRAW_ISA::Floats;
  using Words = SAMEDRAW_ISA::Words;
  SAMEDRAW_INLINE static Floats splat(float x) { return SAMEDRAW_ISA::splat(x); }
  SAMEDRAW_INLINE static Floats fma(Floats a, Floats b, Floats c) {
    return SAMEDRAW_ISA::fma(a, b, c);
  }
  SAMEDRAW_INLINE static Floats add_to_exponent(Floats x, Floats whole) {
    return bits_as<Floats>(bits_as<Words>(x) + (bits_as<Words>(whole) << 23));
  }
};

}  // namespace samedraw
