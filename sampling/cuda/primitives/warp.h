// Operations of one thread or one warp, and the few that only nvcc can spell. All else in the
// kernels is plain C++ over barriers, full-mask warp calls and integer atomics, so that the tests
// can also run it without a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "sampling/row/order.h"

#if defined(__CUDACC__)
#define SAMEDRAW_UNROLL _Pragma("unroll")
// For large functions with many callers. Their arguments go by value, to stay in registers.
#define SAMEDRAW_OUTLINE __device__ __noinline__
#else
#define SAMEDRAW_UNROLL
#define SAMEDRAW_OUTLINE __attribute__((noinline))
#endif
// The same for the fast path. On an H200, a kernel's first 64 KiB of code are in the instruction
// cache when it starts, and each jump beyond them costs a trip to memory. ptxas puts static
// functions right after the kernel's body, sorted by mangled name, so each goes in the inline
// namespace `place_1` or `place_2`. A test checks that all of the first fit.
#define SAMEDRAW_HOT_OUTLINE [[maybe_unused]] static SAMEDRAW_OUTLINE
#define SAMEDRAW_DEVICE __device__ __forceinline__

namespace samedraw::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

// Whether a float converts to 64 bits as quickly as to 32.
#if defined(__CUDA_ARCH__)
inline constexpr bool kQuickWideConversion = __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000;
#else
inline constexpr bool kQuickWideConversion = false;
#endif

SAMEDRAW_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
SAMEDRAW_DEVICE unsigned block_index() { return blockIdx.y * gridDim.x + blockIdx.x; }
SAMEDRAW_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kLanes); }
SAMEDRAW_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kLanes); }

// Returns a value that all lanes hold already. The shuffle tells the compiler that it is
// warp-uniform, so that it does not treat a branch on it as divergent.
template <class T>
SAMEDRAW_DEVICE T uniform_in_warp(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// The larger, where `x` may be NaN and is then passed over.
SAMEDRAW_DEVICE float raised_to(float highest, float x) {
#if defined(__CUDACC__)
  return fmaxf(highest, x);
#else
  return greater(highest, x);  // the C library's passes over quiet NaNs only
#endif
}

// a * b + c, for a `c` so large that the sum is a whole number.
SAMEDRAW_DEVICE float fma_rounded_down(float a, float b, float c) {
#if defined(__CUDACC__)
  return __fmaf_rd(a, b, c);
#else
  return static_cast<float>(std::floor(static_cast<double>(a) * b) + c);
#endif
}

// Lets the compiler use the quicker instructions for shared memory.
SAMEDRAW_DEVICE void assume_shared(const void* address) {
#if defined(__CUDACC__)
  __builtin_assume(__isShared(address));
#else
  harness::require_shared(address);
#endif
}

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

// The same word. For an atomic on an address that all lanes share, ptxas first combines the lanes'
// values, which takes longer than the few atomics that it saves. It cannot see that threadIdx.y is
// 0.
SAMEDRAW_DEVICE std::uint32_t* for_own_atomic(std::uint32_t& word) { return &word + threadIdx.y; }

SAMEDRAW_DEVICE void add_atomically(std::uint64_t& total, std::uint64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(&total), term);
}

// `wanted ? atomicAdd(words + index, term) : 0` in shared memory. nvcc would branch around it.
SAMEDRAW_DEVICE std::uint32_t add_shared_if(bool wanted, std::uint32_t* words, std::uint32_t index,
                                            std::uint32_t term) {
#if defined(__CUDACC__)
  std::uint32_t before = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p atom.shared.add.u32 %0, [%1], %2; }"
               : "+r"(before)
               : "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(words)) + 4 * index),
                 "r"(term), "r"(static_cast<std::uint32_t>(wanted))
               : "memory");
  return before;
#else
  return wanted ? atomicAdd(words + index, term) : 0;
#endif
}

// Adds 1, and returns the new count. It acquires and releases, so the caller sees what earlier
// callers wrote before their call.
SAMEDRAW_DEVICE std::uint32_t count_arrival(std::uint32_t& counter) {
#if defined(__CUDACC__)
  std::uint32_t before;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(&counter) : "memory");
  return before + 1;
#else
  return __atomic_add_fetch(&counter, 1, __ATOMIC_ACQ_REL);
#endif
}

// From sm_90 on, a launch can start while the one before it in the stream is still running.
SAMEDRAW_DEVICE void let_next_launch_start() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The same after a release fence. The next launch then sees all the writes that this thread does,
// even before its own wait.
SAMEDRAW_DEVICE void release_to_next_launch() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
  let_next_launch_start();
}

SAMEDRAW_DEVICE void wait_for_previous_launch() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Ways to combine values across a warp, with its one-instruction reductions. 0 is the identity of
// both.
struct Add {
  SAMEDRAW_DEVICE static std::uint32_t warp(std::uint32_t value) {
    return __reduce_add_sync(kAllLanes, value);
  }

  // In 22-bit pieces, whose sums cannot overflow.
  SAMEDRAW_DEVICE static std::uint64_t warp(std::uint64_t value) {
    std::uint64_t total = 0;
    SAMEDRAW_UNROLL
    for (int shift = 0; shift < 64; shift += 22)
      total += std::uint64_t{warp(static_cast<std::uint32_t>(value >> shift) & 0x3fffffU)} << shift;
    return total;
  }
};

struct Max {
  SAMEDRAW_DEVICE static std::uint32_t warp(std::uint32_t value) {
    return __reduce_max_sync(kAllLanes, value);
  }

  SAMEDRAW_DEVICE static std::uint64_t warp(std::uint64_t value) {
    const auto high = static_cast<std::uint32_t>(value >> 32);
    const std::uint32_t top = warp(high);
    return std::uint64_t{top} << 32 | warp(high == top ? static_cast<std::uint32_t>(value) : 0U);
  }
};

}  // namespace samedraw::cuda
