// The fast path's way to cut a row: list the tokens above one logit, sort them, and keep a prefix.
// These work on `TeamMemory::list`, and on rows that are in shared memory with their tile maxima.
#pragma once

#include "sampling/cuda/primitives/sort.h"
#include "sampling/cuda/teams/passes.h"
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

// A lower bound for a top-k cut: a logit that the maxima of `count` tiles reach, so that at least
// as many tokens do. The lowest float if there is none.
SAMEDRAW_DEVICE float reached_by_tiles(const Row& row, float top, int count) {
  const DistanceBins distances(top);
  const std::uint32_t own = distances.count([&, tile_max = row.tile_max](auto add) {
    assume_shared(tile_max);
    const auto read = [=](int tile) { return tile_max[tile]; };
    if (count > kThreads / 4)
      return Block::share_reads(row.tiles(), read, [&](int /*tile*/, float x) { add(x); });
    // Few of so few tiles fall to the same thread, so it is enough that each counts its highest.
    float highest = -kInfinity;
    Block::share_reads(row.tiles(), read,
                       [&](int /*tile*/, float x) { highest = fmaxf(highest, x); });
    add(highest);
  });
  const bool short_of_count = prefix_sum(own).before + own < static_cast<std::uint32_t>(count);
  __syncthreads();
  const int bins = 1 + static_cast<int>(reduce<Add>(short_of_count ? 1U : 0U));
  return bins <= DistanceBins::kLast ? distances.lowest_in(bins) : -kLargestFloat;
}

// Lists the tokens from `lowest` up, as far as there is `room`, and counts all of them in
// `num_found`. With a `goal` other than -inf, it leaves out most of those that cannot score that in
// the draw.
template <Rows kRows, class N>
SAMEDRAW_DEVICE void list_tokens_of(const Row& row, float lowest, int room, const DrawWith<N>& draw,
                                    float goal) {
  TeamMemory& memory = team_memory();
  const auto least = [&](int tile) {
    return fmaxf(lowest, draw.least_logit(memory.tile_noise[tile], goal));
  };
  __syncthreads();
  if (thread_index() == 0) memory.num_found = 0;
  scan_from<kRows>(row, all_tiles(row), least, [&](const BandSegment& segment) {
    std::uint32_t members = segment.members();
    if (goal != -kInfinity) members = contenders(segment, members, draw, goal);
    append(segment, members, memory.list.data(), room);
  });
  __syncthreads();
}

SAMEDRAW_OUTLINE inline void list_irregular_tokens(const Row& row, float lowest, int room,
                                                   Draw draw, float goal) {
  list_tokens_of<Rows::kShared>(row, lowest, room, draw, goal);
}

SAMEDRAW_HOT_OUTLINE void list_tokens_in(const Row& row, float lowest, int room, Draw draw,
                                         float goal) {
  assume_shared(&row);
  return is_regular(row.data, row.size)
             ? list_tokens_of<Rows::kRegular>(row, lowest, room, draw, goal)
             : list_irregular_tokens(row, lowest, room, draw, goal);
}

// For a watermark's noise. This and the next are kept out of the code that a launch prefetches.
template <class N>
SAMEDRAW_OUTLINE void list_tokens_in(const Row& row, float lowest, int room, DrawWith<N> draw,
                                     float goal) {
  assume_shared(&row);
  return is_regular(row.data, row.size)
             ? list_tokens_of<Rows::kRegular>(row, lowest, room, draw, goal)
             : list_tokens_of<Rows::kShared>(row, lowest, room, draw, goal);
}

template <class N>
SAMEDRAW_OUTLINE Key draw_from_list(int size, Key lowest, DrawWith<N> draw, Key best) {
  Block team;
  return draw_in_list(team, team_memory().list.data(), size, {lowest, ~Key{0}}, draw, best);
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
    rank += count_where(static_cast<int>(rank), static_cast<int>(bin.high),
                        [&](int other) { return memory.spare[other] > key; });
    memory.list[rank] = key;
  });
  __syncthreads();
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
  __syncthreads();
  return 1 + static_cast<int>(reduce<Add>(short_of_need));
}

}  // namespace samedraw::cuda
