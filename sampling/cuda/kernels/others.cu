// The kernels that need no summary: gradients, changes to histories, copies and fills.
#include "sampling/cuda/kernels/kernels.h"
#include "sampling/cuda/teams/gradient_team.h"
#include "sampling/rules/pipeline.h"

namespace samedraw::cuda {

// The grid is rows by ranges of columns.
template <DType kType>
static __global__ void __launch_bounds__(kThreads)
    gradient_kernel(const __grid_constant__ GradientJob job) {
  GradientTeam team;
  const int begin = static_cast<int>(blockIdx.y) * kGradientColumns;
  write_gradient(team, job, kType, static_cast<int>(blockIdx.x),
                 {begin, begin + lesser(kGradientColumns, job.columns - begin)});
}

// For the jobs that read no logits, such as those that change histories.
template <class Job>
static __global__ void __launch_bounds__(kThreads, 1)
    history_kernel(const __grid_constant__ Job job) {
  Block team;
  Block::start();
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

OtherKernels other_kernels() {
  return {
      .gradient = {gradient_kernel<DType{0}>, gradient_kernel<DType{1}>, gradient_kernel<DType{2}>},
      .merge_scores = history_kernel<ScoreMergeJob>,
      .append = history_kernel<AppendJob>,
      .truncate = history_kernel<TruncateJob>,
      .drafts = history_kernel<DraftJob>,
      .copy = copy_kernel,
      .fill = fill_kernel};
}

}  // namespace samedraw::cuda
