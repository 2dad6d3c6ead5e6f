// The fast path's way to cut a row: list the tokens above one logit, sort them, and keep a prefix.
// These work on `TeamMemory::list`, and on a `Row` that is in shared memory with its tile maxima.
#pragma once

#include "sampling/cuda/primitives/sort.h"
#include "sampling/cuda/teams/sieve.h"
#include "sampling/row/distribution.h"

namespace samedraw::cuda {

// Histograms here have a bin for each thread, by a logit's distance below the top. Bins widen with
// it, from 1/16 to 1/2, and the last one holds all that is about 60 or more below.
class DistanceBins {
 public:
  static constexpr int kLast = kThreads - 1;

  SAMEDRAW_DEVICE explicit DistanceBins(float top) : top_(top) {}

  [[nodiscard]] SAMEDRAW_DEVICE int bin(float x) const {
    return lesser((bits_as<int>(top_ - x + kOffset) - bits_as<int>(kOffset)) >> kShift, kLast);
  }

  // No logit in the first `count` bins is lower.
  [[nodiscard]] SAMEDRAW_DEVICE float lowest_in(int count) const {
    return top_ - (bits_as<float>(bits_as<int>(kOffset) + (count << kShift)) - kOffset);
  }

  // Builds the histogram of the logits that share_values(add) passes to `add`, except for the last
  // bin. Returns the count of this thread's bin.
  template <class F>
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t count(F share_values) const {
    auto& bins = team_memory().bins;
    __syncthreads();
    bins[thread_index()].count = 0;
    __syncthreads();
    share_values([&](float x) {
      if (bin(x) < kLast) atomicAdd(&bins[bin(x)].count, 1U);
    });
    __syncthreads();
    return bins[thread_index()].count;
  }

 private:
  static constexpr float kOffset = 4;
  static constexpr int kShift = 17;
  float top_;
};

// A logit that `count` of the values that share_values(add) passes to `add` reach, or the lowest
// float if there is none. If they are logits of distinct tokens, that bounds a top-k cut from
// below.
template <class F>
SAMEDRAW_DEVICE float reached_by(float top, int count, F share_values) {
  const DistanceBins distances(top);
  const std::uint32_t own = distances.count(share_values);
  const bool short_of_count = prefix_sum(own).before + own < static_cast<std::uint32_t>(count);
  const int bins = 1 + __syncthreads_count(static_cast<int>(short_of_count));
  return bins <= DistanceBins::kLast ? distances.lowest_in(bins) : -kLargestFloat;
}

SAMEDRAW_DEVICE float reached_by_tiles(const Row& row, float top, int count) {
  return reached_by(top, count, [&, tile_max = row.tile_max, tiles = row.tiles()](auto add) {
    assume_shared(tile_max);
    const auto read = [=](int tile) { return tile_max[tile]; };
    if (count > kThreads / 4)
      return Block::share_reads(tiles, read, [&](int /*tile*/, float x) { add(x); });
    // Few of so few tiles fall to the same thread, so it is enough that each counts its highest.
    float highest = -kInfinity;
    Block::share_reads(tiles, read, [&](int /*tile*/, float x) { highest = fmaxf(highest, x); });
    add(highest);
  });
}

// For a watermark's noise, which is kept out of the code that a launch prefetches.
template <class N>
SAMEDRAW_OUTLINE Key draw_from_list(int size, Key lowest, DrawWith<N> draw, Key best) {
  Block team;
  return draw_in_list(team, team_memory().list.data(), size, {lowest, ~Key{0}}, draw, best);
}

inline namespace place_1 {

// Lists the tokens from `lowest` up. More than kListKeys means that they do not fit.
SAMEDRAW_HOT_OUTLINE int list_from(const Row& row, float lowest) {
  return collect_sifted<true>(row, whole_band(Band::from(lowest)), team_memory().list.data(),
                              kListKeys, [](int /*id*/, float /*x*/) { return true; });
}

// The best score among `best` and the keys from `lowest` up in the list.
SAMEDRAW_HOT_OUTLINE Key draw_from_list(int size, Key lowest, Draw draw, Key best) {
  Block team;
  return draw_in_list(team, team_memory().list.data(), size, {lowest, ~Key{0}}, draw, best);
}

// Puts the first `wanted` of `size` keys in order: a counting sort by bin, after which each key
// finds its rank among the few in its bin.
SAMEDRAW_HOT_OUTLINE void sort_listed(float top, int size, int wanted) {
  TeamMemory& memory = team_memory();
  if (size <= kMostCounted) return sort_by_counting(memory.list.data(), size);
  const DistanceBins distances(top);
  const std::uint32_t own = distances.count(
      [&](auto add) { Block::share(size, [&](int i) { add(value_of(memory.list[i])); }); });
  const std::uint32_t start = prefix_sum(own).before;
  // Once the keys are placed, a bin's are from `low` to `high`.
  memory.bins[thread_index()] = {start, start, 0};
  Block::for_each(size, [&](int i) {
    const Key key = memory.list[i];
    memory.spare[atomicAdd(&memory.bins[distances.bin(value_of(key))].high, 1U)] = key;
  });
  Block::share(size, [&](int i) {
    const Key key = memory.spare[i];
    const Bin& bin = memory.bins[distances.bin(value_of(key))];
    std::uint32_t rank = bin.low;
    if (rank >= static_cast<std::uint32_t>(wanted)) return;
    rank +=
        count_larger(memory.spare.data(), static_cast<int>(rank), static_cast<int>(bin.high), key);
    memory.list[rank] = key;
  });
  __syncthreads();
}

}  // namespace place_1

inline namespace place_2 {

// The best score among the tokens from `lowest` up, in a row whose tiles' noise is known.
SAMEDRAW_HOT_OUTLINE Key draw_from_row(const Row& row, Key lowest, Draw draw) {
  assume_shared(&row);
  assume_shared(row.tile_max);
  return best_score<true>(row, {lowest, ~Key{0}}, draw, team_memory().tile_noise.data(),
                          Draw::initial_best());
}

}  // namespace place_2

// Lists a row's first `count` tokens and some more, once those from `lowest` up have overflowed the
// list. The keys that did fit give a higher bound, unless they are nearly equal.
SAMEDRAW_OUTLINE inline int list_fewer(const Row& row, float top, float lowest, int count) {
  SAMEDRAW_NO_UNROLL
  for (;;) {
    const float bound = reached_by(top, count, [](auto add) {
      Block::share(kListKeys, [&](int i) { add(value_of(team_memory().list[i])); });
    });
    if (bound <= lowest) return kListKeys + 1;
    lowest = bound;
    if (const int size = list_from(row, lowest); size <= kListKeys) return size;
  }
}

// How many of `size` sorted keys it takes to hold `share` of `total`, which all of them do. Keys
// below `lowest` weigh nothing, and a total of 0 stands for that of the keys.
SAMEDRAW_DEVICE int count_to_mass(const Scale& scale, int size, Key lowest, double share,
                                  Mass total) {
  const auto& list = team_memory().list;
  const int each = (size + kThreads - 1) / kThreads;
  const int begin = lesser(thread_index() * each, size);
  const int end = lesser(begin + each, size);
  auto& running = team_memory().spare;
  Mass own = 0;
  __syncthreads();
  SAMEDRAW_NO_UNROLL
  for (int i = begin; i < end; ++i) {
    own += list[i] >= lowest ? scale.mass(value_of(list[i])) : 0;
    running[i] = own;
  }
  const PrefixSum<Mass> masses = prefix_sum(own);
  const Mass need = mass_for(share, total != 0 ? total : masses.total);
  std::uint32_t short_of_need = 0;
  SAMEDRAW_NO_UNROLL
  for (int i = begin; i < end; ++i) short_of_need += masses.before + running[i] < need ? 1 : 0;
  if (each == 1) return 1 + __syncthreads_count(static_cast<int>(short_of_need));
  __syncthreads();
  return 1 + static_cast<int>(reduce<Add>(short_of_need));
}

}  // namespace samedraw::cuda
