// The order of a row's tokens, highest logit first and then lowest id, as one integer key.
#pragma once

#include <cstdint>

#include "sampling/support/debug_check.h"
#include "sampling/support/portable.h"

namespace samedraw {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLargestFloat = 0x1.fffffep127F;

template <class To, class From>
SAMEDRAW_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SAMEDRAW_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SAMEDRAW_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

// Maps floats to consecutive integers in the same order. Both zeros get the same one.
SAMEDRAW_INLINE std::uint32_t ordinal(float x) {
  const auto bits = bits_as<std::uint32_t>(x);
  const std::uint32_t sign = 0U - (bits >> 31);
  return 0x80000000U + (((bits & 0x7fffffffU) ^ sign) - sign);
}

SAMEDRAW_INLINE float from_ordinal(std::uint32_t n) {
  return bits_as<float>(n >= 0x80000000U ? n - 0x80000000U : 0U - n);
}

// The least float that is at least `x`.
SAMEDRAW_INLINE float round_up(double x) {
  const auto nearest = static_cast<float>(greater<double>(x, -kLargestFloat));
  return nearest < x ? from_ordinal(ordinal(nearest) + 1) : nearest;
}

// A larger key comes earlier in the order. No token has key 0.
using Key = std::uint64_t;

SAMEDRAW_INLINE Key make_key(float x, int id) {
  return Key{ordinal(x)} << 32 | ~static_cast<std::uint32_t>(id);
}
SAMEDRAW_INLINE float value_of(Key key) {
  return from_ordinal(static_cast<std::uint32_t>(key >> 32));
}
SAMEDRAW_INLINE int id_of(Key key) { return static_cast<int>(~static_cast<std::uint32_t>(key)); }

// Bounds on the keys of all tokens whose logit is `x`.
SAMEDRAW_INLINE Key first_key(float x) { return make_key(x, 0); }
SAMEDRAW_INLINE Key last_key(float x) { return Key{ordinal(x)} << 32; }

// A contiguous stretch of the order, both ends included. It never holds a token at -inf.
struct Band {
  Key lo;
  Key hi;

  SAMEDRAW_INLINE static Band everything() {
    return {last_key(-kLargestFloat), first_key(kInfinity)};
  }
  // For a finite `x`.
  SAMEDRAW_INLINE static Band from(float x) { return {last_key(x), ~Key{0}}; }
  SAMEDRAW_INLINE static Band nothing() { return {1, 0}; }

  [[nodiscard]] SAMEDRAW_INLINE bool empty() const { return lo > hi; }
  [[nodiscard]] SAMEDRAW_INLINE bool contains(Key key) const {
    return (static_cast<int>(lo <= key) & static_cast<int>(key <= hi)) != 0;
  }
  [[nodiscard]] SAMEDRAW_INLINE Band within(Key low, Key high) const {
    return {greater(lo, low), lesser(hi, high)};
  }
  [[nodiscard]] SAMEDRAW_INLINE Band at_least(float x) const { return within(last_key(x), hi); }
};

}  // namespace samedraw
