// The kernels and their launches, for the C++ compiler.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "sampling/cuda/kernels/first_read.cu"
#include "sampling/cuda/kernels/marked_step.cu"
#include "sampling/cuda/kernels/others.cu"
#include "sampling/cuda/kernels/score.cu"
#include "sampling/cuda/kernels/shards.cu"
#include "sampling/cuda/kernels/small_shards.cu"
#include "sampling/cuda/kernels/small_step.cu"
#include "sampling/cuda/kernels/step.cu"
#include "sampling/cuda/launch.cu"
// NOLINTEND(bugprone-suspicious-include)
