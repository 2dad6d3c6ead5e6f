// Finds a cut in a list of keys: a weighted radix select, until only a few keys are left.
#pragma once

#include "sampling/cpu/kernels.h"
#include "sampling/cpu/simd.h"
#include "sampling/row/ranking.h"

namespace samedraw::SAMEDRAW_ISA {

// The keys that may hold the cut, and how much of their weight is still to be taken.
struct Candidates {
  WeightedLevel* items;
  int count;
  Mass need;
};

// Writes the level and weight of each key in the ranking's band, and returns how many there are.
inline int weigh_keys(const Key* keys, int n, const Ranking ranking, WeightedLevel* items) {
  const bool in_vectors = ranking.by_mass && !ranking.scale.infinite();
  const Band band = ranking.by_mass ? ranking.band.at_least(ranking.scale.floor) : ranking.band;
  constexpr int kBlock = 64;
  alignas(Floats) std::array<float, kBlock> weights;
  weights.fill(ranking.by_mass ? kTopMass : 1);
  int count = 0;
  for (int begin = 0; begin < n; begin += kBlock) {
    const int size = lesser(n - begin, kBlock);
    if (in_vectors) {
      for (int i = 0; i < size; ++i) weights[i] = value_of(keys[begin + i]);
      for (int i = 0; i < size; i += kLanes) {
        const Floats x = lane_min(lane_max(load(&weights[i]), splat(ranking.scale.floor)),
                                  splat(ranking.scale.top));
        store(&weights[i], ranking.scale.weight(ranking.scale.gap(x)));
      }
    }
    for (int i = 0; i < size; ++i) {
      const Key key = keys[begin + i];
      items[count] = {ranking.level(key), truncate_term(weights[i])};
      count += static_cast<int>(key >= band.lo) & static_cast<int>(key <= band.hi);
    }
  }
  return count;
}

// Keeps the candidates in the cut's bin. Returns false if they all have one level.
inline bool narrow_by_histogram(Candidates& left) {
  constexpr int kBinBits = 6;
  WeightedLevel* const items = left.items;
  const int count = left.count;
  Level lowest = items[0].level;
  Level highest = lowest;
  for (int i = 1; i < count; ++i) {
    lowest = lesser(lowest, items[i].level);
    highest = greater(highest, items[i].level);
  }
  if (lowest == highest) return false;
  const int shift = greater(64 - __builtin_clzll(highest - lowest) - kBinBits, 0);
  std::array<Mass, 1 << kBinBits> bins{};
  for (int i = 0; i < count; ++i) bins[(highest - items[i].level) >> shift] += items[i].weight;
  std::uint64_t bin = 0;
  for (; bins[bin] < left.need; ++bin) left.need -= bins[bin];
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    const WeightedLevel item = items[i];
    items[kept] = item;
    kept += static_cast<int>((highest - item.level) >> shift == bin);
  }
  left.count = kept;
  return true;
}

// The cut among a few candidates. Comparing every pair takes no branch.
inline Level select_among_few(const Candidates& left) {
  Level cut = 0;
  for (int i = 0; i < left.count; ++i) {
    const Level level = left.items[i].level;
    Mass reached = 0;
    for (int j = 0; j < left.count; ++j)
      reached += left.items[j].weight & (0 - static_cast<Mass>(left.items[j].level >= level));
    cut = greater(cut, reached >= left.need ? level : 0);
  }
  return cut;
}

// `items` has room for kCpuListSize.
inline Cut select_in_list(const Key* keys, int n, const Ranking& ranking, Mass need,
                          WeightedLevel* items) {
  Candidates left{items, weigh_keys(keys, n, ranking, items), need};
  Mass total = 0;
  for (int i = 0; i < left.count; ++i) total += items[i].weight;
  if (total < need) return {0, total};
  constexpr int kFew = 8;
  while (left.count > kFew) {
    if (!narrow_by_histogram(left)) return {items[0].level, total};
  }
  return {select_among_few(left), total};
}

}  // namespace samedraw::SAMEDRAW_ISA
