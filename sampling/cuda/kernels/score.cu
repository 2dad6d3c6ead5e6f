#include "sampling/cuda/kernels/sample_rows.h"

namespace samedraw::cuda {

RowKernel<ScoreJob> score_kernel() { return entry_kernel<ScoreJob>; }

}  // namespace samedraw::cuda
