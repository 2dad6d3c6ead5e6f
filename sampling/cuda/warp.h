// Operations of one thread or one warp, and the few that only nvcc can spell. All else in the
// kernels is plain C++ over barriers, full-mask warp calls and integer atomics, so that the tests
// can also run it without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "sampling/order.h"

#if defined(__CUDACC__)
#define SAMEDRAW_UNROLL _Pragma("unroll")
#define SAMEDRAW_NO_UNROLL _Pragma("unroll 1")
// For large functions with many callers. Their arguments go by value, to stay in registers.
#define SAMEDRAW_OUTLINE __device__ __noinline__
#else
#define SAMEDRAW_UNROLL
#define SAMEDRAW_NO_UNROLL
#define SAMEDRAW_OUTLINE [[gnu::noinline]]
#endif
#define SAMEDRAW_DEVICE __device__ __forceinline__

namespace samedraw::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

SAMEDRAW_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
SAMEDRAW_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kLanes); }
SAMEDRAW_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kLanes); }

// For a word that other threads may be writing.
SAMEDRAW_DEVICE std::uint32_t load_relaxed(const std::uint32_t& word) {
#if defined(__CUDACC__)
  return *static_cast<const volatile std::uint32_t*>(&word);
#else
  return __atomic_load_n(&word, __ATOMIC_RELAXED);
#endif
}

SAMEDRAW_DEVICE void store_relaxed(std::uint32_t& word, std::uint32_t value) {
#if defined(__CUDACC__)
  *static_cast<volatile std::uint32_t*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_RELAXED);
#endif
}

// From sm_90 on, a launch can start while the one before it in the stream is still running.
SAMEDRAW_DEVICE void let_next_launch_start() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

SAMEDRAW_DEVICE void wait_for_previous_launch() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Ways to combine values: two at a time, and across a warp with its one-instruction reductions.
struct Add {
  SAMEDRAW_DEVICE static std::uint64_t pair(std::uint64_t a, std::uint64_t b) { return a + b; }

  // In 22-bit pieces, whose sums cannot overflow.
  SAMEDRAW_DEVICE static std::uint64_t warp(std::uint64_t value) {
    std::uint64_t total = 0;
    SAMEDRAW_UNROLL
    for (int shift = 0; shift < 64; shift += 22) {
      const auto piece = static_cast<unsigned>(value >> shift) & 0x3fffffU;
      total += std::uint64_t{__reduce_add_sync(kAllLanes, piece)} << shift;
    }
    return total;
  }
};

struct Max {
  SAMEDRAW_DEVICE static std::uint64_t pair(std::uint64_t a, std::uint64_t b) {
    return greater(a, b);
  }

  SAMEDRAW_DEVICE static std::uint64_t warp(std::uint64_t value) {
    const auto high = static_cast<unsigned>(value >> 32);
    const unsigned top = __reduce_max_sync(kAllLanes, high);
    const unsigned low = high == top ? static_cast<unsigned>(value) : 0U;
    return std::uint64_t{top} << 32 | __reduce_max_sync(kAllLanes, low);
  }
};

}  // namespace samedraw::cuda
