#include "sampling/cuda/kernels/shard_rows.h"

namespace samedraw::cuda {

RowKernel<ShardJob> shard_kernel_for(ShardPhase phase) {
  return shard_kernel_of<kBlocksPerMultiprocessor>(phase);
}

}  // namespace samedraw::cuda
