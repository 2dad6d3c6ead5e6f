// The loops and atomics of a Team (see sampling/row/team.h) for one thread block.
#pragma once

#include <array>
#include <concepts>
#include <type_traits>

#include "sampling/cuda/primitives/warp.h"
#include "sampling/row/team.h"

extern "C" {
extern __shared__ uint4 block_memory[];  // NOLINT(modernize-avoid-c-arrays)
}

namespace samedraw::cuda {

// Every thread holds the pipeline's whole state, most of it in registers.
inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kLanes;

// The last warp has the least to do in most loops, so work for one thread can overlap with them.
SAMEDRAW_DEVICE bool is_last_thread() { return thread_index() == kThreads - 1; }

// A kernel's shared memory is one struct, which is this or starts with it.
struct BlockMemory {
  std::array<std::array<std::uint64_t, kWarps>, 2> partials;
  std::uint32_t tickets;
};

template <class Memory>
SAMEDRAW_DEVICE Memory& shared_memory() {
  return *reinterpret_cast<Memory*>(block_memory);
}

// Lane w gets the partial result n of warp w, and lanes past the last warp get 0.
template <class T>
SAMEDRAW_DEVICE T partial_of(std::size_t n) {
  const auto& partials = shared_memory<BlockMemory>().partials[n];
  return lane_index() < kWarps ? static_cast<T>(partials[lane_index()]) : T{0};
}

// Combines each of N values over the block. A barrier must separate this from an earlier call.
template <class Op, class T, std::size_t N>
SAMEDRAW_DEVICE std::array<T, N> reduce(std::array<T, N> values) {
  auto& partials = shared_memory<BlockMemory>().partials;
  static_assert(N <= 2);
  SAMEDRAW_UNROLL
  for (std::size_t n = 0; n < N; ++n) {
    const T partial = Op::warp(values[n]);
    if (lane_index() == 0) partials[n][warp_index()] = partial;
  }
  __syncthreads();
  SAMEDRAW_UNROLL
  for (std::size_t n = 0; n < N; ++n) values[n] = Op::warp(partial_of<T>(n));
  return values;
}

template <class Op, std::unsigned_integral T>
SAMEDRAW_DEVICE T reduce(T value) {
  return reduce<Op>(std::array{value})[0];
}

template <class T>
struct PrefixSum {
  T before;  // over the threads ahead of this one
  T total;
};

// A barrier must separate this from an earlier call, or from a `reduce`.
template <std::unsigned_integral T>
SAMEDRAW_DEVICE PrefixSum<T> prefix_sum(T value) {
  auto& partials = shared_memory<BlockMemory>().partials[0];
  T running = value;
  SAMEDRAW_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, running, distance);
    if (lane_index() >= distance) running += other;
  }
  if (lane_index() == kLanes - 1) partials[warp_index()] = running;
  __syncthreads();
  const T partial = partial_of<T>(0);
  return {running - value + Add::warp(lane_index() < warp_index() ? partial : T{0}),
          Add::warp(partial)};
}

// Hands out consecutive indices from 0 with an atomic counter in shared memory, for compaction. It
// counts from the word's last value, since clearing that would take a barrier. A barrier must
// separate `take` from the constructor and from `taken`.
class Counter {
 public:
  SAMEDRAW_DEVICE explicit Counter(std::uint32_t& word)
      : word_(for_own_atomic(word)), first_(word) {}

  [[nodiscard]] SAMEDRAW_DEVICE int take(int count = 1) const {
    return static_cast<int>(atomicAdd(word_, static_cast<std::uint32_t>(count)) - first_);
  }

  [[nodiscard]] SAMEDRAW_DEVICE int taken() const { return static_cast<int>(*word_ - first_); }

 private:
  std::uint32_t* word_;
  std::uint32_t first_;
};

// A `Counter` whose constructor and `close` are those barriers.
class Tickets : public Counter {
 public:
  SAMEDRAW_DEVICE Tickets() : Counter(shared_memory<BlockMemory>().tickets) { __syncthreads(); }

  [[nodiscard]] SAMEDRAW_DEVICE int close() const {
    __syncthreads();
    return taken();
  }
};

// The largest of the threads' values, from a reduction of unsigned integers.
template <class T, class Reduce>
SAMEDRAW_DEVICE T largest(T own, Reduce reduce) {
  if constexpr (std::is_same_v<T, Key>) {
    return reduce(own);
  } else if constexpr (std::is_same_v<T, float>) {
    return from_ordinal(reduce(ordinal(own)));
  } else {
    static_assert(std::is_same_v<T, int>);
    constexpr std::uint32_t kSign = 0x80000000U;
    return static_cast<int>(reduce(static_cast<std::uint32_t>(own) ^ kSign) ^ kSign);
  }
}

struct Block : AllCapabilities {
  static constexpr bool kFastPath = false;
  static constexpr bool kWatermarks = false;
  static constexpr bool kParallelRows = true;
  static constexpr bool kTracksState = true;
  static constexpr bool kOneThread = false;

  // A kernel calls this first.
  SAMEDRAW_DEVICE static void start() {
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

  template <class Read, class F>
  SAMEDRAW_DEVICE static void for_each_read(int n, Read read, F action) {
    __syncthreads();
    share_reads(n, read, action);
    __syncthreads();
  }

  template <class Test, class F>
  SAMEDRAW_DEVICE static void for_each_where(int n, Test test, F action) {
    for_each(n, [&](int i) {
      if (test(i)) action(i);
    });
  }

  template <class Test, class F>
  SAMEDRAW_DEVICE static bool any_where(int n, Test test, F confirm) {
    bool found = false;
    __syncthreads();
    share_reads(n, test, [&](int i, bool passed) { found = found || (passed && confirm(i)); });
    return reduce<Max>(found ? 1U : 0U) != 0;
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
    return largest(least, [](auto own) { return reduce<Max>(own); });
  }

  // In these two, each warp finds the result by itself.
  template <class F>
  SAMEDRAW_DEVICE static std::uint64_t sum_of_few(int n, F term) {
    std::uint64_t total = 0;
    SAMEDRAW_NO_UNROLL
    for (int i = lane_index(); i < n; i += kLanes) total += term(i);
    return Add::warp(total);
  }

  template <class T, class F>
  SAMEDRAW_DEVICE static T max_of_few(int n, T least, F value) {
    SAMEDRAW_NO_UNROLL
    for (int i = lane_index(); i < n; i += kLanes) least = greater<T>(least, value(i));
    return largest(least, [](auto own) { return Max::warp(own); });
  }

  // The largest value(i), none of which is NaN, or -inf.
  template <class F>
  SAMEDRAW_DEVICE static float highest_of(int n, F value) {
    float top = -kInfinity;
    __syncthreads();
    share_reads(n, value, [&](int /*i*/, float x) { top = fmaxf(top, x); });
    return from_ordinal(reduce<Max>(ordinal(top)));
  }

  SAMEDRAW_DEVICE static int find(const float* values, int n, float value) {
    std::uint32_t from_end = 0;
    __syncthreads();
    share_reads(
        n, [=](int i) { return values[i]; },
        [&](int i, float x) {
          from_end = greater<std::uint32_t>(from_end, x == value ? n - i : 0);
        });
    return n - static_cast<int>(reduce<Max>(from_end));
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
  SAMEDRAW_DEVICE static void add_to(std::uint64_t& total, std::uint64_t term) {
    add_atomically(total, term);
  }
  SAMEDRAW_DEVICE static std::uint32_t add(std::uint32_t& word, std::uint32_t value) {
    return atomicAdd(&word, value);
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

  // `share` with several loads in flight. With five, one iteration covers the tiles of a usual
  // vocabulary.
  template <class Read, class F>
  SAMEDRAW_DEVICE static void share_reads(int n, Read read, F action) {
    constexpr int kAtOnce = 5;
    SAMEDRAW_NO_UNROLL
    for (int first = thread_index(); first < n; first += kAtOnce * kThreads) {
      std::array<decltype(read(0)), kAtOnce> values;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = read(first + i * kThreads < n ? first + i * kThreads : first);
      if constexpr (sizeof(values[0]) <= 8) {
        SAMEDRAW_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          if (first + i * kThreads < n) action(first + i * kThreads, values[i]);
        }
      } else {
        // Larger reads come with longer actions, so this loop is not unrolled. Shifting `values`
        // down avoids a variable index, which would move them out of registers.
        SAMEDRAW_NO_UNROLL
        for (int i = first; i < lesser(first + kAtOnce * kThreads, n); i += kThreads) {
          action(i, values[0]);
          SAMEDRAW_UNROLL
          for (int j = 1; j < kAtOnce; ++j) values[j - 1] = values[j];
        }
      }
    }
  }
};

}  // namespace samedraw::cuda
