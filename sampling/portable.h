// What lets one source serve CUDA and every CPU instruction set.
#pragma once

#if defined(__CUDACC__)
#define SAMEDRAW_SHARED __host__ __device__
// Marks a template over a Team. Under nvcc only the device instantiates those.
#define SAMEDRAW_TEAM __device__
#else
#define SAMEDRAW_SHARED
#define SAMEDRAW_TEAM
#endif

// For shared code that does not depend on a Team. It must leave no symbol behind: the linker would
// keep one instruction set's copy, and run it on processors that lack that set.
#define SAMEDRAW_INLINE SAMEDRAW_SHARED inline __attribute__((always_inline))
