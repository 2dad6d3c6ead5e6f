// Checks the tensors that Python passes, and gives them as plain views.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>

#include "bindings/torch/libtorch.h"

namespace samedraw::python {

// A view, and the tensor that it points into: the caller's, or a copy if that had gaps in its rows.
template <class View>
struct Held {
  View view;
  py::object tensor;
};

// These raise TypeError or ValueError, naming the argument.
Held<Logits> logits_from(py::handle object, Device device, int vocab_size);
std::int64_t columns_of(const Held<Logits>& logits);
// None gives an absent matrix. With `token_ids`, int64 is converted too.
Held<IntMatrix> ints_from(py::handle object, const char* name, Device device, bool token_ids);

bool is_tensor(py::handle object);
py::object storage_of(py::handle tensor);
// The address of a storage's or a tensor's first byte, as a Python int.
py::object address_of(py::handle storage);
// A tensor whose values are in its own memory: `object`, or the one that it wraps, as a replicated
// DTensor does. Raises, naming the type, if there is none. Any other object is returned as it is.
py::object plain_tensor(py::handle object, const char* name);

// Integers of any width in the host's memory. `width` and `stride` are in bytes.
struct IntArray {
  const std::byte* data;
  std::int64_t size;
  std::int64_t stride;
  int width;
  bool is_signed;
};

// Empty unless the tensor has one dimension of integers. One on a GPU is copied to the host.
std::optional<Held<IntArray>> int_array_from(py::handle tensor, const char* name);

// The memory of a contiguous tensor whose elements have `width` bytes, wherever it is. None is
// empty.
std::span<std::byte> bytes_of(py::handle tensor, std::size_t width);

inline py::object tensor_over(const Buffer& buffer, std::int32_t* data,
                              std::initializer_list<std::int64_t> shape, Device device) {
  return tensor_over(buffer, data, kInt32, shape, device);
}
inline py::object tensor_over(const Buffer& buffer, float* data,
                              std::initializer_list<std::int64_t> shape, Device device) {
  return tensor_over(buffer, data, kFloat32, shape, device);
}

// torch's allocator for a GPU. Empty for the CPU, where the backend's is faster.
Allocator torch_allocator(Device device);

}  // namespace samedraw::python
