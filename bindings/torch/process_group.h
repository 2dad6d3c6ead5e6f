// A collective over a Python process group, which ties the extension to no version of c10d.
#pragma once

#include "bindings/torch/tensors.h"
#include "samedraw/dp/collective.h"

namespace samedraw::python {

// Moves the memory of `device` over a torch.distributed.ProcessGroup.
std::shared_ptr<dp::Collective> collective_from(py::handle process_group, Device device);

}  // namespace samedraw::python
