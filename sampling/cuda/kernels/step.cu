#include "sampling/cuda/kernels/sample_rows.h"

namespace samedraw::cuda {

RowKernel<StepJob> step_kernel() { return entry_kernel<StepJob>; }

}  // namespace samedraw::cuda
