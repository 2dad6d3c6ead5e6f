#include "bindings/convert/values.h"

#include "bindings/torch/tensors.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

std::string complaint(const Name& name, py::handle value) {
  return concat(name.name, " must be ",
                name.allowed != nullptr ? name.allowed : describe_allowed(name.name),
                name.secret ? "" : ", got " + brief(value));
}

bool is_bool(py::handle value) {
  return PyBool_Check(value.ptr()) ||
         std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.bool");
}

py::object index_from(py::handle value, Name name) {
  if (PyLong_CheckExact(value.ptr())) return py::reinterpret_borrow<py::object>(value);
  PyObject* index = is_bool(value) ? nullptr : PyNumber_Index(plain_tensor(value, name.name).ptr());
  if (index == nullptr) {
    PyErr_Clear();
    name.wrong_type(value);
  }
  return py::reinterpret_steal<py::object>(index);
}

}  // namespace

void set_error(std::string_view type, const char* message) {
  py::set_error(py::module_::import("samedraw.errors").attr(py::str(type)), message);
}

std::string brief(py::handle value) {
  return py::module_::import("samedraw._brief").attr("brief")(value).cast<std::string>();
}

void Name::refuse_type(const std::string& message) const {
  if (!is_parameter()) throw py::type_error(message);
  set_error("ParameterTypeError", message.c_str());
  throw py::error_already_set();
}

void Name::refuse_value(const std::string& message) const {
  if (is_parameter()) refuse<ParameterError>(message);
  refuse(message);
}

void Name::wrong_type(py::handle value) const { refuse_type(complaint(*this, value)); }
void Name::wrong_value(py::handle value) const { refuse_value(complaint(*this, value)); }

Int int_from(py::handle value, Name name) {
  int overflow = 0;
  const Int result = PyLong_AsLongLongAndOverflow(index_from(value, name).ptr(), &overflow);
  if (overflow == 0) return result;
  return overflow > 0 ? INT64_MAX : INT64_MIN;
}

int int32_from(py::handle value, const char* name) {
  const Int result = int_from(value, {name, "an integer"});
  if (result != static_cast<int>(result)) Name{name, "within 32 bits"}.wrong_value(value);
  return static_cast<int>(result);
}

std::optional<int> optional_int32_from(py::handle value, const char* name) {
  return value.is_none() ? std::nullopt : std::optional(int32_from(value, name));
}

double float_from(py::handle value, Name name) {
  if (is_bool(value)) name.wrong_type(value);
  const double result = PyFloat_AsDouble(plain_tensor(value, name.name).ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) {
    const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
    PyErr_Clear();
    too_large ? name.wrong_value(value) : name.wrong_type(value);
  }
  return result;
}

bool bool_from(py::handle value, Name name) {
  if (!is_bool(value)) name.wrong_type(value);
  return PyObject_IsTrue(value.ptr()) == 1;
}

Seed seed_from(py::handle value, Name name) {
  const py::object index = index_from(value, name);
  int overflow = 0;
  const Int seed = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow == 0) return seed;
  if (overflow < 0 || index > py::int_(UINT64_MAX)) name.wrong_value(value);
  return index.cast<std::uint64_t>();
}

py::object seed_to_python(Seed seed) {
  return seed < 0 ? py::int_(static_cast<std::int64_t>(seed))
                  : py::int_(static_cast<std::uint64_t>(seed));
}

std::string text_from(py::handle value, Name name) {
  if (!PyUnicode_Check(value.ptr())) name.wrong_type(value);
  const auto bytes = py::reinterpret_steal<py::bytes>(
      PyUnicode_AsEncodedString(value.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

std::string choice_from(py::handle value, Name name) {
  std::string text = text_from(value, name);
  if (constexpr std::size_t kLongest = 64; text.size() > kLongest) name.wrong_value(value);
  return text;
}

py::tuple items_from(py::handle value, Name name) {
  auto source = py::reinterpret_borrow<py::object>(value);
  if (!PyList_CheckExact(value.ptr()) && !PyTuple_CheckExact(value.ptr())) {
    if (py::hasattr(value, "tolist")) source = plain_tensor(value, name.name).attr("tolist")();
    if (PyUnicode_Check(source.ptr()) || PyBytes_Check(source.ptr()) ||
        py::hasattr(source, "keys") || !py::isinstance<py::iterable>(source)) {
      name.wrong_type(value);
    }
  }
  return source;
}

std::string_view req_id_from(py::handle value) {
  if (!PyUnicode_Check(value.ptr())) Name{"a request id", "a str"}.wrong_type(value);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) {
    PyErr_Clear();
    Name{"a request id", "valid Unicode"}.wrong_value(value);
  }
  return {text, static_cast<std::size_t>(size)};
}

ReqIds::ReqIds(py::handle value)
    : items(items_from(value, {"req_ids", "a list of request ids, with None for an idle row"})) {
  ids.reserve(items.size());
  for (const py::handle item : items) ids.push_back(item.is_none() ? ReqId() : req_id_from(item));
}

}  // namespace samedraw::python
