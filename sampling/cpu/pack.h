// Several vectors that take each operation in turn. A mass is a chain of a dozen dependent
// operations, and a processor cannot look far enough ahead to overlap many chains by itself.
#pragma once

#include "sampling/cpu/simd.h"

namespace samedraw::SAMEDRAW_ISA {

inline constexpr int kPackVectors = 8;

struct Pack {
  std::array<Floats, kPackVectors> vectors;

  template <class F>
  SAMEDRAW_INLINE static Pack of(F vector) {
    Pack pack;
#pragma GCC unroll 8
    for (int i = 0; i < kPackVectors; ++i) pack.vectors[i] = vector(i);
    return pack;
  }

  SAMEDRAW_INLINE Floats operator[](int i) const { return vectors[i]; }
  SAMEDRAW_INLINE Pack operator-(const Pack& b) const {
    return of([&](int i) { return vectors[i] - b[i]; });
  }
  SAMEDRAW_INLINE Pack operator*(const Pack& b) const {
    return of([&](int i) { return vectors[i] * b[i]; });
  }
  SAMEDRAW_INLINE Pack operator*(float b) const {
    return of([&](int i) { return vectors[i] * b; });
  }
};

template <class T>
SAMEDRAW_INLINE Pack load_pack(const T* from) {
  return Pack::of([=](int i) { return load_unordered(from + i / 2 * 2 * kLanes)[i % 2]; });
}

}  // namespace samedraw::SAMEDRAW_ISA

namespace samedraw {

template <>
struct Lanes<SAMEDRAW_ISA::Pack> {
  using Pack = SAMEDRAW_ISA::Pack;
  using One = Lanes<SAMEDRAW_ISA::Floats>;
  SAMEDRAW_INLINE static Pack splat(float x) {
    return Pack::of([=](int /*i*/) { return One::splat(x); });
  }
  SAMEDRAW_INLINE static Pack fma(const Pack& a, const Pack& b, const Pack& c) {
    return Pack::of([&](int i) { return One::fma(a[i], b[i], c[i]); });
  }
  SAMEDRAW_INLINE static Pack add_to_exponent(const Pack& x, const Pack& whole) {
    return Pack::of([&](int i) { return One::add_to_exponent(x[i], whole[i]); });
  }
};

}  // namespace samedraw
