// libtorch's stable C functions and its DLPack exchange table, which every torch from 2.10 on has.
// They are looked up in the loaded torch, so building needs neither its headers nor its libraries.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <span>

#include "sampling/device/backend.h"

namespace samedraw::python {

namespace py = pybind11;

// Imports torch. Call it before anything below.
void load_torch();
py::handle tensor_type();

inline constexpr DLDataType kByte{kDLUInt, 8, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};
inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};

inline bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}
inline int element_bytes(DLDataType type) { return type.bits * type.lanes / 8; }

// The result is valid until the tensor is changed, and its `byte_offset` is 0. Raises if DLPack
// cannot describe the tensor.
DLTensor describe(py::handle tensor);

// A contiguous tensor of one or two dimensions over part of `buffer`, which it keeps alive.
py::object tensor_over(const Buffer& buffer, void* data, DLDataType type,
                       std::span<const std::int64_t> shape, Device device);

// The functions below need no GIL.

// Memory from torch's allocator. A tensor over it shares torch's storage, as `record_stream` needs.
Buffer torch_memory(Device device, std::size_t bytes);
ThreadPool torch_threads();
// torch's current cudaStream_t. Null for the CPU, and for a GPU that torch does not have.
void* current_stream(Device device);
// Makes a GPU the current one while the result lives. The backend could do that itself, but in
// switching back to GPU 0 it would open a context there, which takes memory. torch does not.
std::shared_ptr<void> select_device(Device device);

// The scope of a long call into the library: the GIL is released, and `device` is the current one.
// Python objects must be dropped outside it.
struct WithoutGil {
  explicit WithoutGil(Device device)
      : stream(current_stream(device)), selected(select_device(device)) {}

  void* stream;  // torch's current one, which the call must work on
  std::shared_ptr<void> selected;
  py::gil_scoped_release released;
};

}  // namespace samedraw::python
