// Lists a row's first k tokens, and few others, from the tiles with the highest maxima.
#pragma once

#include "sampling/cpu/passes.h"

namespace samedraw::SAMEDRAW_ISA {

// A key of `band` that about `rank` tiles reach, and no fewer, or else its lowest. This bisects the
// range of the tiles' maxima.
inline Key key_of_tiles(const Row& row, const Band& band, int rank) {
  const int tiles = row.tiles();
  Floats least = splat(value_of(band.hi));
  for (int tile = 0; tile + kLanes <= tiles; tile += kLanes)
    least = lane_min(load(row.tile_max + tile), least);
  std::uint32_t low = ordinal(greater(lowest(least), value_of(band.lo)));
  std::uint32_t high = ordinal(value_of(band.hi));
  int above = 0;  // the tiles above `high`
  while (low < high) {
    const std::uint32_t middle = high - (high - low) / 2;
    int count = 0;
    for (int tile = 0; tile < tiles; ++tile)
      count += static_cast<int>(row.tile_max[tile] >= from_ordinal(middle));
    if (count >= rank && count <= rank + rank / 4) return Key{middle} << 32;
    low = count >= rank ? middle : low;
    high = count >= rank ? high : middle - 1;
    above = count >= rank ? above : count;
  }
  // Of tiles that tie, the first ones are enough.
  const float x = from_ordinal(low);
  for (int tile = 0; tile < tiles; ++tile) {
    above += static_cast<int>(row.tile_max[tile] == x);
    if (above == rank)
      return lesser(greater(make_key(x, (tile + 1) * kTileSize - 1), band.lo), band.hi);
  }
  return band.lo;
}

// Writes keys that include the first `k` of a band, or all that it has. Returns how many it wrote,
// or -1 if a general selection is needed.
inline int list_first_keys(const Row& row, const Band& band, int k, Key* keys) {
  if (k > row.tiles() / 2 || k > kCpuListSize / 4) return -1;
  int count = 0;
  // Whether the list is now enough, unless it is longer than `room`.
  const auto list_tiles = [&](int rank, int room) {
    const Key low = key_of_tiles(row, band, rank);
    count = collect_pass(row, {low, band.hi}, keys, room);
    return count >= k || low == band.lo;
  };
  const int few = 2 * k + kTileSize;
  if (!list_tiles(k, few)) return -1;
  if (count <= few) return count;
  // The high tokens lie close together, so fewer than k tiles may hold the first k.
  for (int rank = lesser(k / kTileSize + 2, k); !list_tiles(rank, kCpuListSize); rank *= 3) {
  }
  return count <= kCpuListSize ? count : -1;
}

}  // namespace samedraw::SAMEDRAW_ISA
