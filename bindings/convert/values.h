// Reads numbers, texts and request ids from Python objects, NumPy's and torch's included.
#pragma once

#include <pybind11/pybind11.h>

#include "samedraw/runner.h"

namespace samedraw::python {

namespace py = pybind11;

// Sets Python's error to the class of that name in samedraw.errors.
void set_error(std::string_view type, const char* message);

// An argument or a parameter, for error messages.
struct Name {
  const char* name;
  // What it may be. By default, what the parameter of that name may be.
  const char* allowed = nullptr;
  // Whether a wrong value may hold a watermark's key, and so must not be quoted.
  bool secret = false;

  // A parameter's errors have types of their own in samedraw.errors.
  [[nodiscard]] bool is_parameter() const { return !describe_allowed(name).empty(); }
  // These raise a TypeError and a ValueError that say what the value may be.
  [[noreturn]] void wrong_type(py::handle value) const;
  [[noreturn]] void wrong_value(py::handle value) const;
  // The same two kinds of error, with a message of the caller's.
  [[noreturn]] void refuse_type(const std::string& message) const;
  [[noreturn]] void refuse_value(const std::string& message) const;
};

// A short form of any value, for a message.
std::string brief(py::handle value);

// Saturates at the ends of int64.
Int int_from(py::handle value, Name name);
int int32_from(py::handle value, const char* name);
// Empty for None.
std::optional<int> optional_int32_from(py::handle value, const char* name);
double float_from(py::handle value, Name name);
bool bool_from(py::handle value, Name name);
Seed seed_from(py::handle value, Name name);
py::object seed_to_python(Seed seed);
// UTF-8, with a backslash escape for a lone surrogate.
std::string text_from(py::handle value, Name name);
// One of a few names. A long text is refused here, since the library would quote it whole.
std::string choice_from(py::handle value, Name name);

// The items of a list, tuple, set, array or the like, but not of a string or a mapping.
py::tuple items_from(py::handle value, Name name);

// Calls visit(key, value) for each item of a dict or any other mapping.
template <class F>
void for_each_item(py::handle mapping, Name name, F visit) {
  if (!py::hasattr(mapping, "items")) name.wrong_type(mapping);
  for (const py::handle item : mapping.attr("items")()) {
    const auto pair = item.cast<py::tuple>();
    visit(py::object(pair[0]), py::object(pair[1]));
  }
}

// Valid while `value` lives.
std::string_view req_id_from(py::handle value);

struct ReqIds {
  explicit ReqIds(py::handle value);

  py::tuple items;  // which keeps alive the strings that `ids` point into
  std::vector<ReqId> ids;
};

}  // namespace samedraw::python
