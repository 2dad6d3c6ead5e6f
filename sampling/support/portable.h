// What lets one source serve CUDA and every CPU instruction set.
#pragma once

#include "samedraw/host_device.h"

#if defined(__CUDACC__)
// For a template over a Team. Under nvcc only the device instantiates those.
#define SAMEDRAW_TEAM __device__
// The same for a large one with many callers, of which a kernel should hold one copy.
#define SAMEDRAW_TEAM_OUTLINE __device__ __noinline__
#else
#define SAMEDRAW_TEAM
#define SAMEDRAW_TEAM_OUTLINE
#endif

#if defined(__CUDA_ARCH__)
#define SAMEDRAW_NO_UNROLL _Pragma("unroll 1")
#else
#define SAMEDRAW_NO_UNROLL
#endif
