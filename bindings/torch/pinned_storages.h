// Protects a step's tensors from its logits processors, which may run any Python code.
#pragma once

#include <array>

#include "bindings/convert/values.h"

namespace samedraw::python {

// Keeps the tensors' storages alive, even if a processor points the tensors at other ones.
class PinnedStorages {
 public:
  // A null handle stands for a tensor that the step does not have.
  PinnedStorages(py::handle logits, py::handle bitmask, py::handle drafts = {});
  PinnedStorages(const PinnedStorages&) = delete;
  PinnedStorages& operator=(const PinnedStorages&) = delete;
  ~PinnedStorages();

  // Whether a storage of this thread's current step has been resized, which frees its memory.
  static bool any_moved();

 private:
  struct Pinned {
    py::object storage;
    py::object address;
  };

  std::array<Pinned, 3> pinned_;
  const PinnedStorages* outer_;  // the step whose processor started this one, if any
};

}  // namespace samedraw::python
