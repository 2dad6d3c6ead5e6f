// The kernels. No block ever waits for another in its own launch.
#pragma once

#include "sampling/backend.h"
#include "sampling/cuda/team.h"
#include "sampling/pipeline.h"

namespace samedraw::cuda {

inline constexpr int kSummaryThreads = 128;
inline constexpr int kSummaryWarps = kSummaryThreads / kLanes;

// A warp for each strip of each row, so that even one row is spread over the GPU.
static __global__ void __launch_bounds__(kSummaryThreads)
    summary_kernel(const Logits logits, int vocab_size, const Workspace* workspace) {
  let_next_launch_start();
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  if (index >= strips_for(vocab_size)) return;
  const Row row{logits.row(blockIdx.y), logits.dtype, vocab_size};
  const Strip strip(row, index);
  strip.summarize(workspace->raw_tile_max[blockIdx.y], workspace->strip_nans[blockIdx.y]);
}

// A block for each entry. With more entries than blocks, a block takes several in turn.
template <class Job>
static __global__ void __launch_bounds__(kThreads, 1)
    entry_kernel(const __grid_constant__ Job job, int num_entries, int vocab_size, bool summarized,
                 const Workspace* workspace) {
  BlockTeam team(*workspace, vocab_size, summarized);
  for (auto index = static_cast<int>(blockIdx.x); index < num_entries;
       index += static_cast<int>(gridDim.x)) {
    run_entry(team, job, index);
  }
  // Even with no row to read: the stream must not move on while the summaries are being written.
  wait_for_previous_launch();
}

static __global__ void __launch_bounds__(kThreads, 1)
    update_kernel(const __grid_constant__ UpdateJob job) {
  Block team;
  run_entry(team, job, static_cast<int>(blockIdx.x));
}

template <class Unit>
SAMEDRAW_DEVICE void copy_units(const Copy& copy) {
  const auto width = static_cast<int>(copy.bytes / sizeof(Unit));
  Block::share(width * static_cast<int>(copy.rows), [&](int i) {
    const auto* from = reinterpret_cast<const Unit*>(static_cast<const char*>(copy.from) +
                                                     i / width * copy.from_pitch);
    auto* to = reinterpret_cast<Unit*>(static_cast<char*>(copy.to) + i / width * copy.to_pitch);
    to[i % width] = __ldg(from + i % width);
  });
}

// A block for each copy, in the widest unit that its addresses allow.
static __global__ void __launch_bounds__(kThreads) copy_kernel(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  const std::size_t bits = reinterpret_cast<std::uintptr_t>(copy.to) | copy.to_pitch |
                           reinterpret_cast<std::uintptr_t>(copy.from) | copy.from_pitch |
                           copy.bytes;
  if (bits % 16 == 0) return copy_units<uint4>(copy);
  if (bits % 4 == 0) return copy_units<std::uint32_t>(copy);
  if (bits % 2 == 0) return copy_units<std::uint16_t>(copy);
  copy_units<std::uint8_t>(copy);
}

static __global__ void fill_kernel(std::uint32_t* to, std::uint32_t word, std::size_t words) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < words; i += stride) {
    to[i] = word;
  }
}

}  // namespace samedraw::cuda
