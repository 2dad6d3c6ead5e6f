#include "bindings/torch/tensors.h"

#include "bindings/convert/values.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

py::object in_python(const char* function) {
  return py::module_::import("samedraw._tensors").attr(function);
}

std::string text_of(py::handle tensor, const char* attribute) {
  return py::str(tensor.attr(attribute));
}

// Calls a method that has no arguments. It interns the name once, since every step makes such
// calls.
class Method {
 public:
  explicit Method(const char* name) : name_(PyUnicode_InternFromString(name)) {}

  py::object operator()(py::handle object) const {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name_);
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

 private:
  PyObject* name_;
};

bool is_negated(py::handle tensor) {
  static const Method is_neg("is_neg");
  return is_neg(tensor).is(py::handle(Py_True));
}

// How many elements of its storage a tensor spans, gaps included.
std::int64_t extent_of(const DLTensor& tensor) {
  std::int64_t last = 0;
  for (int i = 0; i < tensor.ndim; ++i) {
    if (tensor.shape[i] == 0) return 0;
    last += (tensor.shape[i] - 1) * tensor.strides[i];
  }
  return last + 1;
}

// Empty unless the tensor's storage has memory for all its elements. A wrapper subclass has none,
// though it may give a size and a device, and a slice of one even has a pointer that is not null.
std::optional<DLTensor> in_own_memory(py::handle tensor) {
  static const Method size_of("nbytes");
  if (!py::type::handle_of(tensor).is(tensor_type()) && in_python("is_hollow")(tensor).cast<bool>())
    return {};
  try {
    const DLTensor found = describe(tensor);
    const py::object storage = storage_of(tensor);
    const auto start = address_of(storage).cast<std::uintptr_t>();
    const std::int64_t bytes = extent_of(found) * element_bytes(found.dtype);
    const std::uintptr_t end = reinterpret_cast<std::uintptr_t>(found.data) + bytes;
    if (bytes > 0 && (start == 0 || end > start + size_of(storage).cast<std::size_t>())) return {};
    return found;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {};
  }
}

Held<DLTensor> held(py::object tensor) { return {describe(tensor), std::move(tensor)}; }

// `tensor`, or the tensor inside it if it is a wrapper. Raises if its values are in no memory.
Held<DLTensor> readable(py::handle tensor, const char* name) {
  if (const std::optional<DLTensor> found = in_own_memory(tensor))
    return {*found, py::reinterpret_borrow<py::object>(tensor)};
  const py::object inner = in_python("values_of")(tensor);
  if (is_tensor(inner)) return readable(inner, name);
  const std::string problem = concat(name, " ", std::string(py::str(inner)));
  if (PyErr_GivenExceptionMatches(inner.ptr(), PyExc_TypeError) != 0)
    Name{name}.refuse_type(problem);
  Name{name}.refuse_value(problem);
}

Held<DLTensor> matrix_from(py::handle object, const char* name, Device device) {
  if (!is_tensor(object))
    throw py::type_error(
        concat(name, " must be a torch.Tensor, got ", Py_TYPE(object.ptr())->tp_name));
  Held<DLTensor> matrix = readable(object, name);
  if (matrix.view.ndim != 2) {
    refuse(name, " must have 2 dimensions, got shape ",
           std::string(py::str(py::list(matrix.tensor.attr("shape")))));
  }
  const auto [kind, index] = matrix.view.device;
  if (device.kind == Device::Kind::cpu ? kind != kDLCPU
                                       : kind != kDLCUDA || index != device.index) {
    refuse(name, " is on device ", text_of(matrix.tensor, "device"), ", but the runner is on ",
           device.name());
  }
  return matrix;
}

// The library reads each row as a plain array, so this copies a matrix whose rows have gaps or
// partly overlap. One row that is expanded to many needs no copy.
Held<DLTensor> with_plain_rows(Held<DLTensor> matrix) {
  const std::int64_t* shape = matrix.view.shape;
  const std::int64_t* strides = matrix.view.strides;
  const bool overlapping = shape[0] > 1 && strides[0] != 0 && strides[0] < shape[1];
  if ((shape[1] <= 1 || strides[1] == 1) && !overlapping && !is_negated(matrix.tensor))
    return matrix;
  return held(in_python("contiguous")(matrix.tensor));
}

}  // namespace

py::object storage_of(py::handle tensor) {
  static const Method method("untyped_storage");
  return method(tensor);
}

py::object address_of(py::handle storage) {
  static const Method method("data_ptr");
  return method(storage);
}

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type().ptr())) !=
         0;
}

py::object plain_tensor(py::handle object, const char* name) {
  return is_tensor(object) ? readable(object, name).tensor
                           : py::reinterpret_borrow<py::object>(object);
}

std::optional<Held<IntArray>> int_array_from(py::handle tensor, const char* name) {
  Held<DLTensor> given = readable(tensor, name);
  const DLDataType type = given.view.dtype;
  const bool is_signed = type.code == kDLInt;
  if (given.view.ndim != 1 || !(is_signed || type.code == kDLUInt)) return {};
  if (given.view.device.device_type != kDLCPU || is_negated(given.tensor))
    given = held(in_python("on_host")(given.tensor));
  const DLTensor& host = given.view;
  return Held<IntArray>{{static_cast<const std::byte*>(host.data), host.shape[0],
                         host.strides[0] * element_bytes(type), element_bytes(type), is_signed},
                        std::move(given.tensor)};
}

Held<Logits> logits_from(py::handle object, Device device, int vocab_size) {
  Held<DLTensor> given = matrix_from(object, "logits", device);
  DType dtype = DType::float32;
  if (given.view.dtype == kBFloat16) {
    dtype = DType::bfloat16;
  } else if (given.view.dtype == kFloat16) {
    dtype = DType::float16;
  } else if (given.view.dtype != kFloat32) {
    throw py::type_error("logits must have dtype float32, bfloat16 or float16, got " +
                         text_of(object, "dtype"));
  }
  if (given.view.shape[1] < vocab_size)
    refuse("logits has ", given.view.shape[1], " columns, but vocab_size is ", vocab_size);
  auto [rows, tensor] = with_plain_rows(std::move(given));
  return {{rows.data, dtype, rows.shape[0], rows.strides[0]}, std::move(tensor)};
}

Held<IntMatrix> ints_from(py::handle object, const char* name, Device device, bool token_ids) {
  if (object.is_none()) return {};
  Held<DLTensor> given = matrix_from(object, name, device);
  if (token_ids && given.view.dtype == kInt64) given = held(in_python("narrowed")(given.tensor));
  if (given.view.dtype != kInt32) {
    throw py::type_error(concat(name, " must have dtype int32", token_ids ? " or int64" : "",
                                ", got ", text_of(object, "dtype")));
  }
  auto [rows, tensor] = with_plain_rows(std::move(given));
  return {
      {static_cast<const std::int32_t*>(rows.data), rows.shape[0], rows.shape[1], rows.strides[0]},
      std::move(tensor)};
}

std::span<std::byte> bytes_of(py::handle tensor, std::size_t width) {
  if (tensor.is_none()) return {};
  if (!is_tensor(tensor)) throw py::type_error("expected a tensor");
  const std::optional<DLTensor> given = in_own_memory(tensor);
  if (!given || !tensor.attr("is_contiguous")().cast<bool>() || is_negated(tensor) ||
      std::cmp_not_equal(element_bytes(given->dtype), width)) {
    refuse("expected a contiguous tensor with elements of ", width, " bytes");
  }
  return {static_cast<std::byte*>(given->data), extent_of(*given) * width};
}

std::int64_t columns_of(const Held<Logits>& logits) { return describe(logits.tensor).shape[1]; }

Allocator torch_allocator(Device device) {
  if (device.kind == Device::Kind::cpu) return {};
  return [device](std::size_t bytes) { return torch_memory(device, bytes); };
}

}  // namespace samedraw::python
