#include "bindings/torch/pinned_storages.h"

#include <algorithm>
#include <utility>

#include "bindings/torch/tensors.h"

namespace samedraw::python {
namespace {

thread_local const PinnedStorages* current = nullptr;

}  // namespace

PinnedStorages::PinnedStorages(py::handle logits, py::handle bitmask, py::handle drafts) {
  const auto pin = [](py::handle tensor) {
    if (!tensor) return Pinned{};
    py::object storage = storage_of(tensor);
    py::object address = address_of(storage);
    return Pinned{std::move(storage), std::move(address)};
  };
  pinned_ = {pin(logits), pin(bitmask), pin(drafts)};
  outer_ = std::exchange(current, this);
}

PinnedStorages::~PinnedStorages() { current = outer_; }

bool PinnedStorages::any_moved() {
  return current != nullptr && std::ranges::any_of(current->pinned_, [](const Pinned& one) {
           return one.storage && !address_of(one.storage).equal(one.address);
         });
}

}  // namespace samedraw::python
