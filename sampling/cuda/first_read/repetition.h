// The repetition penalty for a whole segment.
#pragma once

#include "sampling/cuda/primitives/segment.h"

namespace samedraw::cuda {

// Sets each x[i] that has its bit in `repeated` to `with_repetition_penalty` of it.
//
// A GPU's division is a branch and a dozen instructions. With the divisor's rounded reciprocal, a
// product and two multiply-adds give the same rounded quotient, as long as nothing overflows or
// underflows. The few logits for which that is not certain are divided.
SAMEDRAW_DEVICE void penalise_segment(Segment& x, std::uint32_t repeated, float penalty) {
  const float reciprocal = 1 / penalty;
  const float least = penalty > 0x1p-20F && penalty < 0x1p20F ? 0x1p-60F : kInfinity;
  std::uint32_t extreme = 0;
  SAMEDRAW_UNROLL
  for (int i = 0; i < kSegment; ++i) {
    const float rough = x[i] * reciprocal;
    const float quotient = __builtin_fmaf(__builtin_fmaf(-rough, penalty, x[i]), reciprocal, rough);
    const bool usual = (x[i] >= least) & (x[i] < 0x1p60F);
    if ((x[i] > 0) & !usual) extreme |= 1U << i;
    if ((repeated >> i & 1) != 0) x[i] = usual ? quotient : x[i] * (x[i] > 0 ? 1 : penalty);
  }
  for_each_bit(extreme & repeated, [&](int index) {
    const float quotient = pick(x, index) / penalty;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i) x[i] = i == index ? quotient : x[i];
  });
}

}  // namespace samedraw::cuda
