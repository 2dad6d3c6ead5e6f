// The shared memory of a block that samples.
#pragma once

#include "sampling/cuda/block.h"
#include "sampling/cuda/workspace.h"
#include "sampling/slot.h"

namespace samedraw::cuda {

inline constexpr int kListKeys = 2048;
// Rows of up to 327,680 tokens keep their tile maxima here. Longer ones use the workspace.
inline constexpr int kNearTiles = 2560;
// A selection among this few keys compares every pair.
inline constexpr int kFewKeys = 192;

struct alignas(16) Weighed {
  std::uint64_t level;
  std::uint64_t weight;
};

// A histogram's bin. Only 32-bit atomics are native in shared memory, so weights go in two halves.
struct Bin {
  std::uint32_t low;
  std::uint32_t high;
  std::uint32_t count;
};

struct TeamMemory {
  BlockMemory block;
  Slot slot;
  Workspace workspace;
  std::array<Key, kListKeys> list;
  std::array<Key, kListKeys> spare;
  std::array<float, kNearTiles> raw_tile_max;
  std::array<float, kNearTiles> tile_max;
  std::array<std::uint32_t, kNearTiles> stale;
  std::array<std::uint16_t, kNearTiles> open_tiles;
  std::array<Weighed, kFewKeys> few;
  std::array<Bin, kThreads> bins;
  std::uint64_t weight_above;
  std::uint32_t chosen_bin;
  std::uint32_t num_found;
};

// The least that a block may ask for on any supported GPU.
static_assert(sizeof(TeamMemory) <= 99 << 10);

SAMEDRAW_DEVICE TeamMemory& team_memory() { return shared_memory<TeamMemory>(); }

}  // namespace samedraw::cuda
