// `Team::sort`: a bitonic network, in the form whose comparisons all point the same way. Keys past
// the end would be the smallest and would never move, so any length works without padding. A thread
// holds eight keys in registers, and so does three steps of the network between barriers.
#pragma once

#include "sampling/cuda/teams/team_memory.h"

namespace samedraw::cuda {

using EightKeys = std::array<Key, 8>;

// Orders each key against the one at its index ^ `kFlip`.
template <int kFlip>
SAMEDRAW_DEVICE void order_pairs(EightKeys& keys) {
  SAMEDRAW_UNROLL
  for (int i = 0; i < 8; ++i) {
    if ((i ^ kFlip) < i) continue;
    const Key a = keys[i];
    const Key b = keys[i ^ kFlip];
    keys[i] = a < b ? b : a;
    keys[i ^ kFlip] = a < b ? a : b;
  }
}

// Calls order(EightKeys&) for all groups of keys that lie `apart`, a power of two. With `mirrored`,
// a group's last four are the mirror images of its first four.
template <class F>
SAMEDRAW_DEVICE void for_each_eight(Key* keys, int size, int apart, bool mirrored, F order) {
  SAMEDRAW_NO_UNROLL
  for (int group = thread_index();; group += kThreads) {
    const int offset = group & (apart - 1);
    const int first = 8 * (group - offset) + offset;
    if (first >= size) break;
    const int skew = mirrored ? apart - 1 - 2 * offset : 0;
    const auto place = [&](int i) { return first + i * apart + (i < 4 ? 0 : skew); };
    EightKeys held;
    SAMEDRAW_UNROLL
    for (int i = 0; i < 8; ++i) held[i] = place(i) < size ? keys[place(i)] : 0;
    order(held);
    SAMEDRAW_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (place(i) < size) keys[place(i)] = held[i];
    }
  }
  __syncthreads();
}

// Does up to three steps of a merge, from the one at `distance` down. A merge's first step is
// `mirrored`. Returns the distance of the next step, or 0 after the last.
SAMEDRAW_OUTLINE inline int merge_steps(Key* keys, int size, int distance, bool mirrored) {
  const int apart = greater(distance / 4, 1);
  for_each_eight(keys, size, apart, mirrored, [&](EightKeys& held) {
    if (mirrored) {
      order_pairs<7>(held);
    } else if (distance >= 4) {
      order_pairs<4>(held);
    }
    if (distance >= 2) order_pairs<2>(held);
    order_pairs<1>(held);
  });
  return apart / 2;
}

SAMEDRAW_DEVICE void finish_merge(Key* keys, int size, int distance) {
  while (distance > 0) distance = merge_steps(keys, size, distance, false);
}

SAMEDRAW_DEVICE void sort_in_place(Key* keys, int size) {
  for_each_eight(keys, size, 1, false, [](EightKeys& held) {
    order_pairs<1>(held);
    order_pairs<3>(held);
    order_pairs<1>(held);
    order_pairs<7>(held);
    order_pairs<2>(held);
    order_pairs<1>(held);
  });
  for (int half = 8; half < size; half *= 2)
    finish_merge(keys, size, merge_steps(keys, size, half, true));
}

// How many of keys[begin .. end) are larger than `key`, with several loads in flight.
SAMEDRAW_DEVICE int count_larger(const Key* keys, int begin, int end, Key key) {
  constexpr int kAtOnce = 8;
  int count = 0;
  SAMEDRAW_NO_UNROLL
  for (; begin < end; begin += kAtOnce) {
    std::array<Key, kAtOnce> others;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) others[i] = i < end - begin ? keys[begin + i] : 0;
    SAMEDRAW_UNROLL
    for (const Key other : others) count += other > key ? 1 : 0;
  }
  return count;
}

inline constexpr int kMostCounted = 96;

// For at most kMostCounted distinct keys. Two or four lanes count those that go before each.
SAMEDRAW_DEVICE void sort_by_counting(Key* keys, int size) {
  const int shift = size <= kThreads / 4 ? 2 : 1;
  const int own = thread_index() >> shift;
  const int each = (size + (1 << shift) - 1) >> shift;
  const int begin = (thread_index() - (own << shift)) * each;
  const Key key = own < size ? keys[own] : 0;
  int place = count_larger(keys, begin, own < size ? lesser(begin + each, size) : 0, key);
  place += __shfl_xor_sync(kAllLanes, place, 1);
  if (shift == 2) place += __shfl_xor_sync(kAllLanes, place, 2);
  __syncthreads();
  if (own < size && begin == 0) keys[place] = key;
  __syncthreads();
}

// Runs work(keys, size) on a copy in shared memory of each stretch of kListKeys.
template <class F>
SAMEDRAW_DEVICE void for_each_stretch(Key* keys, int size, F work) {
  Key* in_shared = team_memory().spare.data();
  for (int begin = 0; begin < size; begin += kListKeys) {
    const int count = lesser(size - begin, kListKeys);
    Block::for_each_read(
        count, [&](int i) { return keys[begin + i]; }, [&](int i, Key key) { in_shared[i] = key; });
    work(in_shared, count);
    Block::for_each(count, [&](int i) { keys[begin + i] = in_shared[i]; });
  }
}

// Sorting more than kListKeys overwrites `Scratch::spare`.
SAMEDRAW_OUTLINE inline void sort_keys(Key* keys, int size) {
  __syncthreads();
  if (size <= kMostCounted) return sort_by_counting(keys, size);
  if (size <= kListKeys) return sort_in_place(keys, size);
  for_each_stretch(keys, size, [](Key* in_shared, int count) { sort_in_place(in_shared, count); });
  for (int half = kListKeys; half < size; half *= 2) {
    int distance = merge_steps(keys, size, half, true);
    while (distance >= kListKeys) distance = merge_steps(keys, size, distance, false);
    for_each_stretch(keys, size,
                     [=](Key* in_shared, int count) { finish_merge(in_shared, count, distance); });
  }
}

}  // namespace samedraw::cuda
