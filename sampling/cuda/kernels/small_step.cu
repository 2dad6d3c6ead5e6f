#include "sampling/cuda/kernels/sample_rows.h"

namespace samedraw::cuda {

RowKernel<StepJob> small_step_kernel() { return entry_kernel<StepJob, false, 1>; }

}  // namespace samedraw::cuda
