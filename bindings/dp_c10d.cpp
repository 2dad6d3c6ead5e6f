#include "bindings/dp_c10d.h"

#include <torch/csrc/utils/pybind.h>

#include "dp/c10d_collective.h"

namespace samedraw::python {

std::shared_ptr<dp::Collective> collective_from(py::handle process_group, Device device) {
  return std::make_shared<dp::C10dCollective>(
      process_group.cast<c10::intrusive_ptr<c10d::ProcessGroup>>(), c10::Device(device.name()));
}

}  // namespace samedraw::python
