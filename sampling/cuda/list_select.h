// `Team::select`: where the weight of a list of keys reaches a goal. Histograms narrow a long list
// down to a few keys, and each of those then adds up the weights at or above its own level.
#pragma once

#include "sampling/cuda/team_memory.h"
#include "sampling/ruler.h"

namespace samedraw::cuda {

class ListSelection {
 public:
  SAMEDRAW_DEVICE ListSelection(const Key* keys, int size, const Ruler& ruler, Mass need)
      : keys_(keys), size_(size), ruler_(ruler), need_(need), live_(size) {}

  SAMEDRAW_DEVICE Cut find() {
    if (live_ <= kFewKeys) return compare_pairs();
    Mass total = 0;
    // Each round takes at least 7 bits off the interval's width.
    do {
      const Mass wanted = need_;
      const Mass weight = narrow();
      total = greater(total, weight);
      if (weight < wanted || lo_ == hi_) return {lo_, total};
    } while (live_ > kFewKeys);
    return {compare_pairs().level, total};
  }

 private:
  static constexpr int kBinBits = 8;
  static constexpr int kHalfBits = 20;
  static_assert(1 << kBinBits == kThreads);
  static_assert(kListKeys <= 1 << (31 - kHalfBits), "each half's sum must fit in 32 bits");

  // This thread's share of the keys that are in the interval and weigh something.
  template <class F>
  SAMEDRAW_DEVICE void share_live(F action) const {
    Block::share(size_, [&](int i) {
      const Weighed key{ruler_.level(keys_[i]), ruler_.weight(keys_[i])};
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
    const auto [above, total] = weigh_earlier_threads(weight);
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

  // The sum over the threads before this one, and over all.
  SAMEDRAW_DEVICE static std::array<Mass, 2> weigh_earlier_threads(Mass weight) {
    auto& partials = team_memory().block.partials[0];
    Mass running = weight;
    SAMEDRAW_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Mass other = __shfl_up_sync(kAllLanes, running, distance);
      if (lane_index() >= distance) running += other;
    }
    if (lane_index() == kLanes - 1) partials[warp_index()] = running;
    __syncthreads();
    Mass total = 0;
    SAMEDRAW_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < warp_index()) running += partials[warp];
      total += partials[warp];
    }
    return {running - weight, total};
  }

  [[nodiscard]] SAMEDRAW_DEVICE Cut compare_pairs() const {
    auto& few = team_memory().few;
    const Tickets tickets;
    share_live([&](Weighed key) { few[tickets.take()] = key; });
    const int count = tickets.close();

    // Neighbouring threads split a key's comparisons when there are enough of them.
    const int split_bits = count <= kThreads / 4 ? 2 : static_cast<int>(count <= kThreads / 2);
    const int split = 1 << split_bits;
    const int own = thread_index() >> split_bits;
    const Level level = own < count ? few[own].level : 0;
    Mass weight = 0;
    for (int i = own < count ? thread_index() & (split - 1) : count; i < count; i += split) {
      const Weighed other = few[i];
      weight += other.level >= level ? other.weight : 0;
    }
    for (int flip = 1; flip < split; flip *= 2) weight += __shfl_xor_sync(kAllLanes, weight, flip);
    // The lowest key has seen every weight.
    const auto found = reduce<Max, 2>({weight >= need_ ? level : 0, weight});
    return {found[0], found[1]};
  }

  const Key* keys_;
  int size_;
  const Ruler& ruler_;
  // The cut is in [lo_, hi_], which has at most live_ keys, once need_ more of its weight is taken.
  Level lo_ = 0;
  Level hi_ = ~Level{0};
  Mass need_;
  int live_;
};

SAMEDRAW_OUTLINE inline Cut select_in_list(const Key* keys, int size, Ruler ruler, Mass need) {
  return ListSelection(keys, size, ruler, need).find();
}

}  // namespace samedraw::cuda
