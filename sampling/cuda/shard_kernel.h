// The kernel of a `ShardJob`, in which a block does all of an entry's work.
#pragma once

#include "sampling/cuda/kernels.h"
#include "sampling/shards/pipeline.h"

namespace samedraw::cuda {

struct ShardMemory {
  TeamMemory team;
  ShardJob job;  // the kernel's argument, where the functions that it calls can reach it
};

class BlockShardTeam : public BlockTeam {
 public:
  SAMEDRAW_DEVICE static const ShardJob& start(const ShardJob& job, const Workspace& workspace) {
    auto& memory = shared_memory<ShardMemory>();
    once([&] {
      memory.job = job;
      memory.team.block.tickets = 0;
      memory.team.workspace = workspace;
      memory.team.assignment = {job.width(), 0, 0, 0, 0, 1};
      memory.team.num_totals = 0;
    });
    return memory.job;
  }

  SAMEDRAW_DEVICE static int first_id() {
    const ShardJob& job = shared_memory<ShardMemory>().job;
    return job.first_id(job.rank);
  }

  SAMEDRAW_OUTLINE static int summarize_into(Row row, float* tile_max) {
    std::uint32_t nans = 0;
    scan_tiles(
        row, all_tiles(row), [](int /*tile*/) { return true; },
        [&](const Segment& x, int id) {
          const float highest = tile_maximum(x, id < row.size ? kWholeSegment : 0);
          if (id >= row.size) return;
          if (id % kTileSize == 0) tile_max[id / kTileSize] = highest;
          SAMEDRAW_UNROLL
          for (int i = 0; i < kSegment; ++i) nans += std::isnan(x[i]) ? 1 : 0;
        });
    return static_cast<int>(reduce<Add>(nans));
  }

  // A watermark draws only from the joined list, whose ids are the vocabulary's.
  using BlockTeam::draw;
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const Draw& draw, Key best) {
    return draw_in_band(row, band, DrawWith<ShiftedNoise>{draw.scale, {draw.noise, first_id()}},
                        nullptr, best);
  }

 private:
  // The noise of the tokens from `first` on, numbered from 0.
  struct ShiftedNoise {
    Noise noise;
    int first;

    [[nodiscard]] SAMEDRAW_INLINE std::uint32_t hash(int id) const {
      return noise.hash(first + id);
    }
    [[nodiscard]] SAMEDRAW_INLINE std::array<std::uint32_t, 4> four_hashes(int id) const {
      return noise.four_hashes(first + id);
    }
    SAMEDRAW_INLINE static double variate(std::uint32_t hash) { return Noise::variate(hash); }
  };
};

static __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    shard_kernel(const __grid_constant__ ShardJob argument, const Workspace* workspace) {
  BlockShardTeam team;
  const ShardJob& job = BlockShardTeam::start(argument, *workspace);
  SAMEDRAW_NO_UNROLL
  for (auto index = static_cast<int>(blockIdx.x); index < job.step.num_entries;
       index += static_cast<int>(gridDim.x)) {
    run_entry(team, job, index);
  }
}

}  // namespace samedraw::cuda
