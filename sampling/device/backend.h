// What the library's own code needs of a backend: the jobs that it runs, and helpers for its
// memory.
#pragma once

#include "samedraw/backend.h"
#include "sampling/jobs/scratch.h"

namespace samedraw {

// Frees a backend's scratch memory at the end of a scope. An output keeps its backend alive, and
// would otherwise keep that memory too. Declare this before the buffers that should be freed with
// it, so that it is destroyed after them.
class TrimGuard {
 public:
  explicit TrimGuard(Backend& backend) : backend_(backend) {}
  ~TrimGuard() { backend_.trim(); }
  TrimGuard(const TrimGuard&) = delete;
  TrimGuard& operator=(const TrimGuard&) = delete;

 private:
  Backend& backend_;
};

// `buffer` itself if the host can read it, and otherwise a copy.
Buffer on_host(Backend& backend, const Buffer& buffer, std::size_t bytes, const Event& ready = {});

// Copies host values to a new buffer.
template <class T>
Buffer uploaded(Backend& backend, std::span<const T> values) {
  if (values.empty()) return {};
  Buffer buffer = backend.allocate(values.size_bytes());
  backend.upload(buffer.get(), values.data(), values.size_bytes());
  return buffer;
}

template <class T>
T* as(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

}  // namespace samedraw
