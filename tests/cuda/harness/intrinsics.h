// The subset of CUDA's device side that the kernels may use.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are CUDA's names.
#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// Turns `extern __shared__ T block_memory[];` into the declaration of a pointer, so that each block
// can be given its own poisoned allocation of exactly the size that was launched.
#define block_memory (*harness_block_memory)

struct dim3 {
  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr dim3(unsigned nx = 1, unsigned ny = 1, unsigned nz = 1) : x(nx), y(ny), z(nz) {}
  unsigned x, y, z;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" uint4 block_memory[];

namespace harness {

struct Site {
  const char* file;
  int line;
  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

// Whether threads must reach a barrier through the same calls, and not only on the same line.
#ifdef HARNESS_COMPARES_CALL_PATHS
inline constexpr bool kComparesCallPaths = true;
#else
inline constexpr bool kComparesCallPaths = false;
#endif

enum class WarpOp { kSync, kShuffle, kBallot, kAdd, kMin, kMax };

// Returns how many of the block's threads came with `counted`.
int barrier(Site site, bool counted = false);
// Waits for the whole warp. `source` is the lane that a shuffle reads.
std::uint64_t warp_collective(WarpOp op, unsigned mask, std::uint64_t value, unsigned source,
                              Site site);
// Traps unless the address is in the block's shared memory.
void require_shared(const void* address, Site site = Site::here());
// Ends the launch with a sticky error.
[[noreturn]] void trap(const char* what, Site site);

template <class T>
T shuffle(unsigned mask, T value, unsigned source, Site site) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4 && sizeof(T) <= 8);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = warp_collective(WarpOp::kShuffle, mask, bits, source, site);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
concept AtomicWord =
    std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>;

}  // namespace harness

#define HARNESS_SITE harness::Site site = harness::Site::here()

inline void __syncthreads(HARNESS_SITE) { harness::barrier(site); }
inline int __syncthreads_count(int predicate, HARNESS_SITE) {
  return harness::barrier(site, predicate != 0);
}
inline void __syncwarp(unsigned mask = ~0U, HARNESS_SITE) {
  harness::warp_collective(harness::WarpOp::kSync, mask, 0, 0, site);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, HARNESS_SITE) {
  return harness::shuffle(mask, value, static_cast<unsigned>(lane) % 32, site);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, HARNESS_SITE) {
  return harness::shuffle(mask, value, (threadIdx.x ^ static_cast<unsigned>(flip)) % 32, site);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, HARNESS_SITE) {
  const unsigned lane = threadIdx.x % 32;
  return harness::shuffle(mask, value, lane >= delta ? lane - delta : lane, site);
}
inline unsigned __ballot_sync(unsigned mask, int predicate, HARNESS_SITE) {
  return static_cast<unsigned>(
      harness::warp_collective(harness::WarpOp::kBallot, mask, predicate != 0 ? 1 : 0, 0, site));
}
inline unsigned __reduce_add_sync(unsigned mask, unsigned value, HARNESS_SITE) {
  return static_cast<unsigned>(
      harness::warp_collective(harness::WarpOp::kAdd, mask, value, 0, site));
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned value, HARNESS_SITE) {
  return static_cast<unsigned>(
      harness::warp_collective(harness::WarpOp::kMin, mask, value, 0, site));
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned value, HARNESS_SITE) {
  return static_cast<unsigned>(
      harness::warp_collective(harness::WarpOp::kMax, mask, value, 0, site));
}

#undef HARNESS_SITE

template <class T>
T __ldg(const T* address, harness::Site site = harness::Site::here()) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T) != 0) {
    harness::trap("misaligned load", site);
  }
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Launches never overlap here.
inline void cudaTriggerProgrammaticLaunchCompletion() {}
inline void cudaGridDependencySynchronize() {}

inline int __clzll(long long bits) { return std::countl_zero(static_cast<std::uint64_t>(bits)); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((std::uint64_t{high} << 32 | low) >> shift % 32);
}
inline int __ffs(int bits) { return __builtin_ffs(bits); }

template <harness::AtomicWord T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
template <harness::AtomicWord T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
template <harness::AtomicWord T>
T atomicAnd(T* address, std::type_identity_t<T> value) {
  return __atomic_fetch_and(address, value, __ATOMIC_RELAXED);
}
template <harness::AtomicWord T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return __atomic_exchange_n(address, value, __ATOMIC_RELAXED);
}
template <harness::AtomicWord T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  const T old = __atomic_load_n(address, __ATOMIC_RELAXED);
  // Fibers never preempt each other.
  __atomic_store_n(address, value > old ? value : old, __ATOMIC_RELAXED);
  return old;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
