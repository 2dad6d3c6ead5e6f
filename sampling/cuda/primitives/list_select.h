// `Team::select`: a weighted radix select. Histograms narrow a long list down to a few keys, and
// each of those then adds up the weights at or above its own level.
#pragma once

#include "sampling/cuda/teams/team_memory.h"
#include "sampling/row/ranking.h"

namespace samedraw::cuda {

class ListSelection {
 public:
  SAMEDRAW_DEVICE ListSelection(const Key* keys, int size, const Ranking& ranking, Mass need)
      : keys_(keys), size_(size), ranking_(ranking), need_(need), live_(size) {}

  SAMEDRAW_DEVICE Cut find() {
    auto& few = team_memory().few;
    if (size_ <= kFewKeys) {
      Block::for_each(size_, [&](int i) { few[i] = weigh(i); });
      return compare_pairs(size_);
    }
    Mass total = 0;
    // Each round takes at least 7 bits off the interval's width.
    do {
      const Mass wanted = need_;
      const Mass weight = narrow();
      total = greater(total, weight);
      if (weight < wanted || lo_ == hi_) return {lo_, total};
    } while (live_ > kFewKeys);
    const Tickets tickets;
    share_live([&](Weighed key) { few[tickets.take()] = key; });
    return {compare_pairs(tickets.close()).level, total};
  }

 private:
  static constexpr int kBinBits = 8;
  static constexpr int kHalfBits = 20;
  static_assert(1 << kBinBits == kThreads);
  static_assert(kListKeys <= 1 << (31 - kHalfBits), "each half's sum must fit in 32 bits");

  [[nodiscard]] SAMEDRAW_DEVICE Weighed weigh(int i) const {
    return {ranking_.level(keys_[i]), ranking_.weight(keys_[i])};
  }

  // This thread's share of the keys that are in the interval and weigh something.
  template <class F>
  SAMEDRAW_DEVICE void share_live(F action) const {
    Block::share(size_, [&](int i) {
      const Weighed key = weigh(i);
      if (key.weight != 0 && lo_ <= key.level && key.level <= hi_) action(key);
    });
  }

  // Shrinks the interval to the bin that holds the cut, and returns the weight that it had.
  SAMEDRAW_DEVICE Mass narrow() {
    TeamMemory& memory = team_memory();
    __syncthreads();
    memory.bins[thread_index()] = {};
    // Starting from the keys' own range skips the bits that they share, as ties do.
    std::array<std::uint64_t, 2> ends{};
    share_live(
        [&](Weighed key) { ends = {greater(ends[0], ~key.level), greater(ends[1], key.level)}; });
    ends = reduce<Max>(ends);
    lo_ = ~ends[0];
    hi_ = ends[1];
    if (lo_ > hi_) return 0;

    const int shift = greater(64 - __clzll(static_cast<long long>(hi_ - lo_)) - kBinBits, 0);
    share_live([&](Weighed key) {
      Bin& bin = memory.bins[(hi_ - key.level) >> shift];
      atomicAdd(&bin.low, static_cast<std::uint32_t>(key.weight) & ((1U << kHalfBits) - 1));
      atomicAdd(&bin.high, static_cast<std::uint32_t>(key.weight >> kHalfBits));
      atomicAdd(&bin.count, 1U);
    });
    __syncthreads();

    const Bin bin = memory.bins[thread_index()];
    const Mass weight = (Mass{bin.high} << kHalfBits) + bin.low;
    const auto [above, total] = prefix_sum(weight);
    if (total < need_) return total;
    if (above < need_ && need_ <= above + weight) {
      memory.chosen_bin = threadIdx.x;
      memory.weight_above = above;
    }
    __syncthreads();
    need_ -= memory.weight_above;
    live_ = static_cast<int>(memory.bins[memory.chosen_bin].count);
    hi_ -= Level{memory.chosen_bin} << shift;
    lo_ = hi_ - lesser(hi_ - lo_, (Level{1} << shift) - 1);
    return total;
  }

  // Finds the cut among the first `count` of `TeamMemory::few` by comparing all pairs. Four lanes
  // split each key's comparisons.
  [[nodiscard]] SAMEDRAW_DEVICE Cut compare_pairs(int count) const {
    constexpr int kSplit = 4;
    const auto& few = team_memory().few;
    std::array<std::uint64_t, 2> found{};
    SAMEDRAW_NO_UNROLL
    for (int first = warp_index() * kLanes / kSplit; first < count; first += kThreads / kSplit) {
      const Level level = few[lesser(first + lane_index() / kSplit, count - 1)].level;
      Mass weight = 0;
      for (int i = lane_index() % kSplit; i < count; i += kSplit) {
        const Weighed other = few[i];
        if (other.level >= level) weight += other.weight;
      }
      SAMEDRAW_UNROLL
      for (int flip = 1; flip < kSplit; flip *= 2)
        weight += __shfl_xor_sync(kAllLanes, weight, flip);
      // The largest of these sums is the lowest key's, which is the total.
      found = {greater(found[0], weight >= need_ ? level : 0), greater(found[1], weight)};
    }
    found = reduce<Max>(found);
    return {found[0], found[1]};
  }

  const Key* keys_;
  int size_;
  const Ranking& ranking_;
  // The cut is in [lo_, hi_], which holds at most live_ keys. need_ of their weight is still to be
  // taken.
  Level lo_ = 0;
  Level hi_ = ~Level{0};
  Mass need_;
  int live_;
};

SAMEDRAW_OUTLINE inline Cut select_in_list(const Key* keys, int size, Ranking ranking, Mass need) {
  return ListSelection(keys, size, ranking, need).find();
}

}  // namespace samedraw::cuda
