#include "bindings/convert/token_ids.h"

#include <cstring>

#include "bindings/torch/tensors.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

[[noreturn]] void refuse_id(Name name, const std::string& id) {
  name.refuse_value(
      concat(name.name, " has token id ", id, ", but ids must be in [0, vocab_size)"));
}

template <class T>
TokenIds narrowed(const IntArray& array, Name name, bool prompt) {
  TokenIds ids(array.size);
  for (std::int64_t i = 0; i < array.size; ++i) {
    T id = 0;
    std::memcpy(&id, array.data + i * array.stride, sizeof id);
    const bool fits = std::in_range<std::int32_t>(id);
    if (!fits && !prompt) refuse_id(name, std::to_string(id));
    ids[i] = fits ? static_cast<std::int32_t>(id) : -1;
  }
  return ids;
}

TokenIds ids_of(const IntArray& array, Name name, bool prompt) {
  const auto as = [&]<class T>(T /*type*/) {
    return array.is_signed ? narrowed<T>(array, name, prompt)
                           : narrowed<std::make_unsigned_t<T>>(array, name, prompt);
  };
  if (array.width == 1) return as(std::int8_t{});
  if (array.width == 2) return as(std::int16_t{});
  return array.width == 4 ? as(std::int32_t{}) : as(std::int64_t{});
}

// Empty unless `value` offers one dimension of native integers through the buffer protocol.
std::optional<TokenIds> ids_in_buffer(py::handle value, Name name, bool prompt) {
  // A masked array's buffer has the hidden values too.
  if (PyObject_CheckBuffer(value.ptr()) == 0 || PyBytes_Check(value.ptr()) ||
      py::hasattr(value, "mask"))
    return {};
  Py_buffer view;
  if (PyObject_GetBuffer(value.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return {};
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  const std::string_view format = view.format == nullptr ? "B" : view.format;
  const bool is_signed = format.find_first_of("bhilq") == 0;
  if (view.ndim != 1 || format.size() != 1 || !(is_signed || format.find_first_of("BHILQ") == 0))
    return {};
  return ids_of({static_cast<const std::byte*>(view.buf), view.shape[0],
                 view.strides == nullptr ? view.itemsize : view.strides[0],
                 static_cast<int>(view.itemsize), is_signed},
                name, prompt);
}

// Empty unless `value` is a plain list of plain ints that fit. Reading those runs no Python code,
// so the list cannot change meanwhile, and needs no copy.
std::optional<TokenIds> ids_in_list(py::handle value) {
  if (!PyList_CheckExact(value.ptr())) return {};
  TokenIds ids(PyList_GET_SIZE(value.ptr()));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    PyObject* item = PyList_GET_ITEM(value.ptr(), i);
    if (!PyLong_CheckExact(item)) return {};
    int overflow = 0;
    const Int id = PyLong_AsLongAndOverflow(item, &overflow);
    if (overflow != 0 || !std::in_range<std::int32_t>(id)) return {};
    ids[i] = static_cast<std::int32_t>(id);
  }
  return ids;
}

}  // namespace

std::int32_t token_id_from(py::handle value, Name name) {
  const Int id = int_from(value, name);
  if (!std::in_range<std::int32_t>(id)) refuse_id(name, brief(value.attr("__index__")()));
  return static_cast<std::int32_t>(id);
}

TokenIds token_ids_from(py::handle value, Name name, bool prompt) {
  if (value.is_none()) return {};
  if (auto ids = ids_in_list(value)) return *std::move(ids);
  if (auto ids = ids_in_buffer(value, name, prompt)) return *std::move(ids);
  if (is_tensor(value)) {
    if (const auto array = int_array_from(value, name.name))
      return ids_of(array->view, name, prompt);
  }
  const py::tuple items = items_from(value, name);
  TokenIds ids;
  ids.reserve(items.size());
  for (const py::handle item : items) {
    if (PyList_Check(item.ptr()) || PyTuple_Check(item.ptr()))
      name.refuse_type(concat(name.name, " has a list in place of a token id: ", brief(item)));
    const Int id = prompt ? int_from(item, name) : token_id_from(item, name);
    ids.push_back(std::in_range<std::int32_t>(id) ? static_cast<std::int32_t>(id) : -1);
  }
  return ids;
}

TokenIds token_ids_from(py::handle value, const char* name, bool prompt) {
  return token_ids_from(value, Name{name, "a list of token ids"}, prompt);
}

TokenLists token_lists_from(py::handle value, Name name, bool prompt) {
  py::object rows = plain_tensor(value, name.name);
  const bool is_matrix = py::getattr(rows, "ndim", py::none()).equal(py::int_(2)) &&
                         (is_tensor(rows) || py::hasattr(rows, "__array_interface__"));
  if (is_matrix && is_tensor(rows)) rows = rows.attr("cpu")();  // One copy for all rows.
  TokenLists lists;
  for (const py::handle ids : is_matrix ? py::tuple(rows) : items_from(rows, name))
    lists.push_back(token_ids_from(ids, name, prompt));
  return lists;
}

}  // namespace samedraw::python
