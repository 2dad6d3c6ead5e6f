// Logits as 32-bit words: one float32, or two 16-bit values. A GPU has single instructions for
// these operations, and the tests' C++ build spells them out.
#pragma once

#include "sampling/cuda/primitives/warp.h"
#include "sampling/row/row.h"

namespace samedraw::cuda {

SAMEDRAW_DEVICE std::uint32_t minus_infinities(DType dtype) {
  if (dtype == DType::float32) return 0xff800000U;
  return dtype == DType::bfloat16 ? 0xff80ff80U : 0xfc00fc00U;
}

// A word's low (0) or high (1) value. A float32 is both.
SAMEDRAW_DEVICE float unpack(DType dtype, std::uint32_t word, int which) {
  if (dtype == DType::float32) return bits_as<float>(word);
  if (dtype == DType::bfloat16) return bits_as<float>(which == 0 ? word << 16 : word & 0xffff0000U);
  return from_float16(static_cast<std::uint16_t>(word >> 16 * which));
}

// The larger of each pair of values, or NaN if either is.
SAMEDRAW_DEVICE std::uint32_t max_or_nan(DType dtype, std::uint32_t a, std::uint32_t b) {
#if defined(__CUDACC__)
  if (dtype == DType::float32) {
    float x = bits_as<float>(a);
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bits_as<float>(b)));
    return bits_as<std::uint32_t>(x);
  }
  if (dtype == DType::bfloat16) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  const auto larger = [&](int which) {
    const float other = unpack(dtype, b, which);
    return std::isnan(other) || other > unpack(dtype, a, which) ? b : a;
  };
  return (larger(0) & 0xffffU) | (larger(1) & 0xffff0000U);
#endif
}

}  // namespace samedraw::cuda
