// The kernels and their launches, for the C++ compiler.
#include "sampling/cuda/launch.cu"  // NOLINT(bugprone-suspicious-include)
