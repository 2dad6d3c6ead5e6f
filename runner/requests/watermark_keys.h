// A watermark's keys in the form that the rules take.
#pragma once

#include "sampling/jobs/slot.h"

namespace samedraw {

// `watermark` is valid.
WatermarkKeys keys_of(const Watermark& watermark);

}  // namespace samedraw
