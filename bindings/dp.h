// What the bindings of dp/ share.
#pragma once

#include "bindings/module.h"
#include "dp/group.h"

namespace samedraw::python {

// Moves the memory of `device` over a torch.distributed.ProcessGroup.
std::shared_ptr<dp::Collective> collective_from(py::handle process_group, Device device);

// Calls `work` without the GIL, on torch's current stream.
template <class F>
auto released(dp::Group& group, F work) {
  void* stream = current_stream(group.backend()->device());
  const py::gil_scoped_release no_gil;
  group.set_stream(stream);
  return work();
}

}  // namespace samedraw::python
