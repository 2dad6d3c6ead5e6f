// Where the kernels' scratch memory is. They read this from a fixed address on the device, so that
// a captured launch finds memory that has grown since.
#pragma once

#include <cstddef>
#include <cstdint>

#include "sampling/row.h"
#include "sampling/team.h"

namespace samedraw::cuda {

// A warp summarises this many tiles at once, and counts their NaNs together.
inline constexpr int kStripTiles = 8;

SAMEDRAW_INLINE int strips_for(int vocab_size) {
  return (tiles_for(vocab_size) + kStripTiles - 1) / kStripTiles;
}

// Equal arrays, one for each row or block.
template <class T>
struct Slices {
  T* data = nullptr;
  std::int64_t stride = 0;

  SAMEDRAW_INLINE T* operator[](std::int64_t index) const { return data + index * stride; }
};

struct Workspace {
  // By row when a launch of their own makes the summaries, and otherwise by block.
  Slices<float> raw_tile_max;
  Slices<std::int32_t> strip_nans;
  // By block. See `Scratch`.
  Slices<float> tile_max;
  Slices<std::uint32_t> stale;
  Slices<std::uint32_t> allowed;
  Slices<std::uint32_t> touched;
  Slices<float> edited;
  Slices<Key> long_list;
};

}  // namespace samedraw::cuda
