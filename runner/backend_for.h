// Makes the backends that runners and outputs work on.
#pragma once

#include "samedraw/config.h"
#include "sampling/device/backend.h"

namespace samedraw {

inline std::shared_ptr<Backend> backend_for(const RunnerConfig& config) {
  std::shared_ptr<Backend> backend = make_backend(config.device, config.threads);
  backend->set_stream(config.stream);
  backend->set_scratch_allocator(config.allocate_scratch);
  return backend;
}

// A new backend on the device of `busy`, for work on an output. The output's own backend cannot do
// that work, since another thread may be using it for the runner's next step.
inline std::shared_ptr<Backend> backend_beside(const Backend& busy, void* stream) {
  std::shared_ptr<Backend> backend = make_backend(busy.device());
  backend->set_stream(stream);
  return backend;
}

}  // namespace samedraw
