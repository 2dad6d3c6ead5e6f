#include "sampling/cuda/kernels/sample_rows.h"

namespace samedraw::cuda {

RowKernel<StepJob> marked_step_kernel() { return entry_kernel<StepJob, true>; }

}  // namespace samedraw::cuda
