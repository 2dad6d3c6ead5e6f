// The one full read of the logits: each tile's maximum, and how many NaNs there are.
#pragma once

#include "sampling/cuda/octet.h"
#include "sampling/cuda/workspace.h"

namespace samedraw::cuda {

// The work of one warp. Making it starts the loads.
class Strip {
 public:
  SAMEDRAW_DEVICE Strip(const Row& row, int index) : row_(row), index_(index) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kLoads; ++i) fetched_[i] = fetch(row, id(i));
  }

  SAMEDRAW_DEVICE void summarize(float* tile_max, std::int32_t* strip_nans) const {
    unsigned nans = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const Octet x = decode(row_, id(i), fetched_[i]);
      SAMEDRAW_UNROLL
      for (int j = 0; j < kOctet; ++j) nans += x[j] >= -kInfinity ? 0 : 1;
      const float highest = tile_maximum(x);
      if (lane_index() % kTileLanes == 0 && id(i) < row_.size)
        tile_max[id(i) / kTileSize] = highest;
    }
    nans = __reduce_add_sync(kAllLanes, nans);
    if (lane_index() == 0) strip_nans[index_] = static_cast<std::int32_t>(nans);
  }

 private:
  static constexpr int kLoads = kStripTiles * kTileLanes / kLanes;

  [[nodiscard]] SAMEDRAW_DEVICE int id(int load) const {
    return ((index_ * kLoads + load) * kLanes + lane_index()) * kOctet;
  }

  const Row& row_;
  int index_;
  std::array<Fetched, kLoads> fetched_;
};

}  // namespace samedraw::cuda
