// Logarithms, exponentials and token masses. Changing a constant here changes the tokens that a
// seed gives.
//
// They use IEEE basic operations and explicit fused multiply-adds only, and are compiled with
// contraction off, so every processor gives the same bits.
#pragma once

#include <array>
#include <cstdint>

#include "sampling/row/order.h"

namespace samedraw {

inline constexpr double kLn2 = 0.6931471805599453;
inline constexpr double kLog2E = 1.4426950408889634;

// The few operations that are spelled differently for a float and for a vector of floats.
template <class F>
struct Lanes;

template <>
struct Lanes<float> {
  SAMEDRAW_INLINE static float splat(float x) { return x; }
  SAMEDRAW_INLINE static float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
  // Multiplies x by 2 to the power of the integer in the low bits of `whole`.
  SAMEDRAW_INLINE static float add_to_exponent(float x, float whole) {
    return bits_as<float>(bits_as<std::uint32_t>(x) + (bits_as<std::uint32_t>(whole) << 23));
  }
};

// The natural logarithm of a positive normal number, to a relative 1e-13.
SAMEDRAW_INLINE double logarithm(double x) {
  // x = 2^e * m with m in [1/sqrt(2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
  const auto bits = bits_as<std::int64_t>(x);
  const std::int64_t e = (bits - 0x3fe6a09e667f3bcd) >> 52;
  const auto m = bits_as<double>(bits - e * (std::int64_t{1} << 52));
  const double z = (m - 1) / (m + 1);
  const double z2 = z * z;
  const double z4 = z2 * z2;
  const double low = (2.0 + z2 * (2.0 / 3)) + z4 * (2.0 / 5 + z2 * (2.0 / 7));
  const double high = (2.0 / 9 + z2 * (2.0 / 11)) + z4 * (2.0 / 13 + z2 * (2.0 / 15));
  return static_cast<double>(e) * kLn2 + z * (low + z4 * z4 * high);
}

// A cheap lower bound on the base-2 logarithm of a positive normal number, within 0.087. A float's
// bits, read as an integer, interpolate log2 linearly between powers of two.
SAMEDRAW_INLINE float log2_below(float x) {
  return static_cast<float>(bits_as<std::int32_t>(x)) * 0x1p-23F - 127;
}

// e^x for x <= 0, to a relative 1e-13.
SAMEDRAW_INLINE double exponential(double x) {
  if (x < -700) return 0;
  const auto n = static_cast<std::int64_t>(x * kLog2E - 0.5);
  const double r = x - static_cast<double>(n) * kLn2;
  double sum = 1;
  for (int k = 12; k > 0; --k) sum = 1 + sum * r / k;
  return sum * bits_as<double>((n + 1023) << 52);
}

SAMEDRAW_INLINE double power(double base, int exponent) {
  double result = 1;
  SAMEDRAW_NO_UNROLL
  for (; exponent > 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result *= base;
    base *= base;
  }
  return result;
}

SAMEDRAW_INLINE float saturate(double x) {
  return static_cast<float>(lesser<double>(greater<double>(x, -kLargestFloat), kLargestFloat));
}

// A token's unnormalised probability in fixed point, so that sums do not depend on the order of
// addition. The top token's mass is 2^40 and the others' are truncated, which moves a
// log-normaliser by at most vocab_size * 2^-40.
using Mass = std::uint64_t;
inline constexpr float kTopMass = 0x1p40F;

// The least mass that is `share` of `total`, and at least 1.
SAMEDRAW_INLINE Mass mass_for(double share, Mass total) {
  const double exact = greater(share - 1e-12, 0.0) * static_cast<double>(total);
  const auto whole = static_cast<Mass>(exact);
  return greater<Mass>(whole + static_cast<Mass>(static_cast<double>(whole) < exact), 1);
}

// What is known of a row's total mass.
struct MassBounds {
  Mass least = Mass{1} << 40;
  Mass most = Mass{1} << 63;

  [[nodiscard]] SAMEDRAW_INLINE bool exact() const { return least == most; }
};

// A cheap stand-in for a sum of masses, in which the top token's is 1. Each term is 2^-depth
// interpolated linearly between powers of two, and so too large by a factor of 1 to kExcess.
struct RoughMass {
  static constexpr double kExcess = 1.0615;
  // Besides that, the relative error of rounding the terms and their sum.
  static constexpr double kRounding = 1e-4;
  double sum;
};

// Turns logits into masses, for one top logit and one temperature.
struct Scale {
  float top;
  float temperature;
  float shift;  // -top / 4
  float slope;  // bits of probability per unit of gap
  float floor;  // lower logits have no mass

  SAMEDRAW_INLINE static Scale of(float top, float temperature) {
    return {top, temperature, top * -0.25F, static_cast<float>(4 * kLog2E / temperature),
            round_up(static_cast<double>(top) - 47 * kLn2 * temperature)};
  }

  [[nodiscard]] SAMEDRAW_INLINE bool infinite() const { return top == kInfinity; }

  // (x - top) / 4, for a finite top. A quarter keeps the difference finite and the slope normal
  // for any logits and temperature.
  template <class F>
  [[nodiscard]] SAMEDRAW_INLINE F gap(F x) const {
    return Lanes<F>::fma(x, Lanes<F>::splat(0.25F), Lanes<F>::splat(shift));
  }

  // 2^(40 + gap * slope), for the gap of a logit at or above the floor.
  template <class F>
  [[nodiscard]] SAMEDRAW_INLINE F weight(F gap) const {
    using L = Lanes<F>;
    // Adding this rounds to an integer and leaves that integer, plus 40, in the low bits.
    const F rounder = L::splat(0x1.8p23F + 40);
    const F whole = L::fma(gap, L::splat(slope), rounder);
    const F f = L::fma(gap, L::splat(slope), rounder - whole);
    // A minimax fit of 2^f on [-1/2, 1/2] that is exact at 0. Relative error: 1e-7.
    F p = L::fma(f, L::splat(0.0013264734F), L::splat(0.00967153151F));
    p = L::fma(f, p, L::splat(0.055507339F));
    p = L::fma(f, p, L::splat(0.240222418F));
    p = L::fma(f, p, L::splat(0.693146977F));
    p = L::fma(f, p, L::splat(1));
    return L::add_to_exponent(p, whole);
  }

  // Below the floor's gap. Raising lower gaps to this one leaves their masses at 0, and costs less
  // than to mask them.
  [[nodiscard]] SAMEDRAW_INLINE float least_gap() const {
    return temperature * static_cast<float>(-48 * kLn2 / 4);
  }

  // For x <= top.
  [[nodiscard]] SAMEDRAW_INLINE Mass mass(float x) const {
    if (x < floor) return 0;
    return static_cast<std::int64_t>(infinite() ? kTopMass : weight(gap(x)));
  }

  // No lower logit has more mass. Rounding makes masses slightly non-monotonic in the logit, which
  // the margin covers.
  [[nodiscard]] SAMEDRAW_INLINE Mass most_mass_below(float x) const {
    return x <= floor ? 0 : mass(x) + mass(x) / 1024 + 1;
  }

  // Roughly, the logit whose mass is `share` of the top one's. It is finite, and at most the top.
  [[nodiscard]] SAMEDRAW_INLINE float logit_near(float share) const {
    const float depth = lesser(log2_below(share), 0.0F) * static_cast<float>(kLn2);
    return greater(top + depth * temperature, -kLargestFloat);
  }

  // (x - top) / temperature.
  [[nodiscard]] SAMEDRAW_INLINE double relative(float x) const {
    const double distance = x == top ? 0 : static_cast<double>(x) - top;
    return ((distance == 0) | (temperature == 1)) ? distance : distance / temperature;
  }
};

// A term is what a pass sums over a band. It maps a logit to `size` floats in (-1, 2^41), which are
// truncated to integers. `small(x, bits)` is true only if all logits up to x give values below
// 2^bits, so that a backend can add them in 32 bits. `bits` is from 27 to 30.

struct CountTerm {
  static constexpr int size = 1;
  template <class F>
  SAMEDRAW_INLINE std::array<F, 1> operator()(F /*x*/) const {
    return {Lanes<F>::splat(1)};
  }
  [[nodiscard]] SAMEDRAW_INLINE static bool small(float /*x*/, int /*bits*/ = 27) { return true; }
};

struct MassTerm {
  static constexpr int size = 1;
  Scale scale;
  template <class F>
  SAMEDRAW_INLINE std::array<F, 1> operator()(F x) const {
    return of_gap(scale.gap(x));
  }
  template <class F>
  [[nodiscard]] SAMEDRAW_INLINE std::array<F, 1> of_gap(F gap) const {
    return {scale.weight(gap)};
  }
  [[nodiscard]] SAMEDRAW_INLINE bool small(float x, int bits = 27) const {
    return scale.gap(x) * scale.slope < static_cast<float>(bits) - 40.01F;
  }
};

// The mass, and the mass times how many bits the token lies below the top.
struct DepthTerm {
  static constexpr int size = 2;
  Scale scale;
  template <class F>
  SAMEDRAW_INLINE std::array<F, 2> operator()(F x) const {
    return of_gap(scale.gap(x));
  }
  template <class F>
  [[nodiscard]] SAMEDRAW_INLINE std::array<F, 2> of_gap(F gap) const {
    const F weight = scale.weight(gap);
    return {weight, weight * (gap * -scale.slope)};
  }
  [[nodiscard]] SAMEDRAW_INLINE bool small(float x, int bits = 27) const {
    return scale.gap(x) * scale.slope < static_cast<float>(bits) - 44.2F;
  }
};

// The distance below the top in a fixed-point unit, and a count.
struct GapTerm {
  static constexpr int size = 2;
  Scale scale;
  float per_gap;
  template <class F>
  SAMEDRAW_INLINE std::array<F, 2> operator()(F x) const {
    return {scale.gap(x) * per_gap, Lanes<F>::splat(1)};
  }
  [[nodiscard]] SAMEDRAW_INLINE static bool small(float /*x*/, int /*bits*/ = 27) { return true; }
};

// The squared distance from a mean, in a fixed-point unit.
struct DeviationTerm {
  static constexpr int size = 1;
  Scale scale;
  float per_gap;
  float mean;
  template <class F>
  SAMEDRAW_INLINE std::array<F, 1> operator()(F x) const {
    const F d = Lanes<F>::fma(scale.gap(x), Lanes<F>::splat(per_gap), Lanes<F>::splat(-mean));
    return {d * d};
  }
  [[nodiscard]] SAMEDRAW_INLINE static bool small(float /*x*/, int /*bits*/ = 27) { return false; }
};

template <class Term>
using Sums = std::array<std::uint64_t, Term::size>;

SAMEDRAW_INLINE std::uint64_t truncate_term(float term) {
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(term));
}

}  // namespace samedraw
