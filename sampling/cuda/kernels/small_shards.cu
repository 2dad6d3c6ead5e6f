#include "sampling/cuda/kernels/shard_rows.h"

namespace samedraw::cuda {

RowKernel<ShardJob> small_shard_kernel_for(ShardPhase phase) { return shard_kernel_of<1>(phase); }

}  // namespace samedraw::cuda
