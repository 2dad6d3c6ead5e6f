// The loops and atomics of a Team (see sampling/team.h) for one thread block.
#pragma once

#include <array>
#include <type_traits>

#include "sampling/cuda/warp.h"

extern "C" {
extern __shared__ uint4 block_memory[];  // NOLINT(modernize-avoid-c-arrays)
}

namespace samedraw::cuda {

// Every thread holds the pipeline's whole state, most of it in registers. This is the largest block
// whose threads can have all 255.
inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kLanes;

// A kernel's shared memory is one struct, which is this or starts with it.
struct BlockMemory {
  std::array<std::array<std::uint64_t, kWarps>, 2> partials;
  std::uint32_t tickets;
};

template <class Memory>
SAMEDRAW_DEVICE Memory& shared_memory() {
  return *reinterpret_cast<Memory*>(block_memory);
}

// Combines each of N values over the block. A barrier must separate this from an earlier call.
template <class Op, std::size_t N>
SAMEDRAW_DEVICE std::array<std::uint64_t, N> reduce(std::array<std::uint64_t, N> values) {
  auto& partials = shared_memory<BlockMemory>().partials;
  static_assert(N <= 2);
  SAMEDRAW_UNROLL
  for (std::size_t n = 0; n < N; ++n) {
    const std::uint64_t partial = Op::warp(values[n]);
    if (lane_index() == 0) partials[n][warp_index()] = partial;
  }
  __syncthreads();
  SAMEDRAW_UNROLL
  for (std::size_t n = 0; n < N; ++n) {
    values[n] = partials[n][0];
    SAMEDRAW_UNROLL
    for (int warp = 1; warp < kWarps; ++warp) values[n] = Op::pair(values[n], partials[n][warp]);
  }
  return values;
}

template <class Op>
SAMEDRAW_DEVICE std::uint64_t reduce(std::uint64_t value) {
  return reduce<Op, 1>({value})[0];
}

// Hands out consecutive places from 0, between the barriers that opening and closing it are. The
// counter only runs on: clearing it would take a third barrier.
class Tickets {
 public:
  SAMEDRAW_DEVICE Tickets() : first_(counter()) { __syncthreads(); }

  [[nodiscard]] SAMEDRAW_DEVICE int take(int count = 1) const {
    return static_cast<int>(atomicAdd(&counter(), static_cast<std::uint32_t>(count)) - first_);
  }

  // How many were taken.
  [[nodiscard]] SAMEDRAW_DEVICE int close() const {
    __syncthreads();
    return static_cast<int>(counter() - first_);
  }

 private:
  SAMEDRAW_DEVICE static std::uint32_t& counter() { return shared_memory<BlockMemory>().tickets; }

  std::uint32_t first_;
};

struct Block {
  SAMEDRAW_DEVICE Block() {
    once([] { shared_memory<BlockMemory>().tickets = 0; });
  }

  template <class F>
  SAMEDRAW_DEVICE static void once(F action) {
    __syncthreads();
    if (thread_index() == 0) action();
    __syncthreads();
  }

  template <class F>
  SAMEDRAW_DEVICE static void for_each(int n, F action) {
    __syncthreads();
    share(n, action);
    __syncthreads();
  }

  template <class Test, class F>
  SAMEDRAW_DEVICE static void for_each_where(int n, Test test, F action) {
    for_each(n, [&](int i) {
      if (test(i)) action(i);
    });
  }

  template <class F>
  SAMEDRAW_DEVICE static std::uint64_t sum(int n, F term) {
    __syncthreads();
    std::uint64_t total = 0;
    share(n, [&](int i) { total += term(i); });
    return reduce<Add>(total);
  }

  template <class T, class F>
  SAMEDRAW_DEVICE static T max(int n, T least, F value) {
    __syncthreads();
    share(n, [&](int i) { least = greater<T>(least, value(i)); });
    if constexpr (std::is_same_v<T, Key>) {
      return reduce<Max>(least);
    } else if constexpr (std::is_same_v<T, float>) {
      return from_ordinal(static_cast<std::uint32_t>(reduce<Max>(ordinal(least))));
    } else {
      static_assert(std::is_same_v<T, int>);
      constexpr std::uint32_t kSign = 0x80000000U;
      return static_cast<int>(reduce<Max>(static_cast<std::uint32_t>(least) ^ kSign) ^ kSign);
    }
  }

  template <class F>
  SAMEDRAW_DEVICE static Key best_of(int n, Key best, F improve) {
    __syncthreads();
    share(n, [&](int i) { best = improve(best, i); });
    return reduce<Max>(best);
  }

  template <class F>
  SAMEDRAW_DEVICE static int compact(int n, Key* keys, F key) {
    const Tickets tickets;
    share(n, [&](int i) {
      const Key found = key(i);
      if (found != 0) keys[tickets.take()] = found;
    });
    return tickets.close();
  }

  SAMEDRAW_DEVICE static std::uint32_t load(const std::uint32_t& word) {
    return load_relaxed(word);
  }
  SAMEDRAW_DEVICE static void store(std::uint32_t& word, std::uint32_t value) {
    store_relaxed(word, value);
  }
  SAMEDRAW_DEVICE static void set_bits(std::uint32_t& word, std::uint32_t bits) {
    atomicOr(&word, bits);
  }
  SAMEDRAW_DEVICE static void clear_bits(std::uint32_t& word, std::uint32_t bits) {
    atomicAnd(&word, ~bits);
  }
  SAMEDRAW_DEVICE static void raise(std::uint32_t& word, std::uint32_t value) {
    atomicMax(&word, value);
  }
  SAMEDRAW_DEVICE static std::uint32_t exchange(std::uint32_t& word, std::uint32_t value) {
    return atomicExch(&word, value);
  }

  // This thread's share of a loop, with no barrier. Most loops run once or not at all, where
  // unrolling would only add instructions to fetch.
  template <class F>
  SAMEDRAW_DEVICE static void share(int n, F action) {
    SAMEDRAW_NO_UNROLL
    for (int i = thread_index(); i < n; i += kThreads) action(i);
  }
};

}  // namespace samedraw::cuda
