// Bounds a row's total mass during its first read, at half the cost of the exact sum and before the
// row's top is known. Each strip sums 2^(logit * rate) under an exponent of its own, as a blocked
// log-sum-exp does. These are sums of floats, so no result may depend on more than their bounds.
#pragma once

#include "sampling/cuda/primitives/segment.h"
#include "sampling/cuda/workspace.h"

namespace samedraw::cuda {

class MassEstimate {
 public:
  SAMEDRAW_DEVICE explicit MassEstimate(float temperature)
      : rate_(static_cast<float>(kLog2E) / temperature),
        reach_(temperature * static_cast<float>(kLn2)) {}

  // The terms of a strip, whose logits are first raised to `floor`.
  struct Terms {
    float rate;
    float exponent;
    float floor;

    // Adds 2^(x * rate - exponent) / kScale. A cubic with no square term fits 2^(g - 1) for g in
    // [1, 2) to a relative 9.6e-5, and takes only two multiply-adds.
    [[nodiscard]] SAMEDRAW_DEVICE float add(float sum, float x) const {
      const float rounder = 0x1.8p23F + 127 - exponent;
      const float whole = fma_rounded_down(x, rate, rounder);
      const float g = __builtin_fmaf(x, rate, rounder + 1 - whole);
      const float cubic = __builtin_fmaf(__builtin_fmaf(g, g, 6.10395794F), g, 6.00375338F);
      return __builtin_fmaf(cubic, bits_as<float>(bits_as<std::uint32_t>(whole) << 23), sum);
    }
  };

  [[nodiscard]] SAMEDRAW_DEVICE Terms terms_under(float highest) const {
    const float top = fmaxf(highest, fmaxf(-kMostBits * reach_, kLowestLogit));
    return {rate_, floorf(top * rate_), fmaxf(top - 64 * reach_, kLowestLogit)};
  }

  // Whether a row with this scale is within the range that the terms can hold.
  [[nodiscard]] SAMEDRAW_DEVICE bool covers(const Scale& scale) const {
    return fabsf(scale.top) * rate_ < kMostBits - 64 && scale.floor > kLowestLogit + 512;
  }

  // The factor that turns a float sum, taken with this exponent, into a mass. It is infinite if
  // edits have lowered the top so far that such a sum cannot be trusted.
  [[nodiscard]] SAMEDRAW_DEVICE float unit(float exponent, float top) const {
    const float bits = fmaxf(__builtin_fmaf(-top, rate_, exponent), -100);
    Scale in_bits{};
    in_bits.slope = 1;
    return bits > 12 ? kInfinity : kScale * in_bits.weight(bits);
  }

  // From the masses of a row of `size` tokens. A token's term is the same wherever it is
  // summed, so the cubic's error cancels in what was `removed`. The other two margins cover the
  // rounding of the sums and the truncation of each mass.
  SAMEDRAW_DEVICE static MassBounds bounds(Mass unedited, Mass removed, Mass added, int size) {
    const Mass total = unedited + added - lesser(removed, unedited);
    const Mass margin = (total >> 13) + ((unedited + added) >> 16) + 4 * size;
    if (margin > total / 16) return {};
    return {total - margin, total + margin};
  }

 private:
  static constexpr float kScale = 0.0762946282F;
  // Beyond these, `Terms::floor` would not survive its rounding to bf16 or fp16.
  static constexpr float kMostBits = 4096;
  static constexpr float kLowestLogit = -65000;

  float rate_;   // bits for each unit of logit
  float reach_;  // the inverse
};

}  // namespace samedraw::cuda
