// Builds samedraw.Lists. A step makes thousands of small objects, so this uses Python's C API, and
// fills a TokenLogprobs' slots without calling its __init__.
#include <array>

#include "bindings/module.h"
#include "sampling/support/float_mode.h"

namespace samedraw::python {
namespace {

py::object own(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// None of the new objects can be part of a cycle, so a collection now would find nothing.
class PausedCollector {
 public:
  PausedCollector() = default;
  PausedCollector(const PausedCollector&) = delete;
  PausedCollector& operator=(const PausedCollector&) = delete;
  ~PausedCollector() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_ = PyGC_Disable() != 0;
};

template <class Items, class F>
py::object list_of(const Items& items, F convert) {
  py::object list = own(PyList_New(std::ssize(items)));
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i)
    PyList_SET_ITEM(list.ptr(), i, convert(items[i]).release().ptr());
  return list;
}

template <class T, class F>
py::object none_or(const std::optional<T>& value, F convert) {
  return value ? convert(*value) : py::none();
}

py::object integer(int value) { return own(PyLong_FromLong(value)); }
py::object real(float value) { return own(PyFloat_FromDouble(value)); }
py::object text(std::string_view value) {
  return own(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "replace"));
}
py::object integers(const std::vector<int>& values) { return list_of(values, integer); }

py::object pairs(const ScoredTokens& tokens) {
  return list_of(tokens, [](const auto& token) {
    py::object pair = own(PyTuple_New(2));
    PyTuple_SET_ITEM(pair.ptr(), 0, integer(token.first).release().ptr());
    PyTuple_SET_ITEM(pair.ptr(), 1, real(token.second).release().ptr());
    PyObject_GC_UnTrack(pair.ptr());
    return pair;
  });
}

class Builder {
 public:
  Builder() {
    const py::module_ classes = py::module_::import("samedraw.lists");
    lists_class_ = classes.attr("Lists");
    token_class_ = classes.attr("TokenLogprobs");
    cut_set_class_ = classes.attr("CutKeptSet");
    for (std::size_t i = 0; i < kSlotNames.size(); ++i)
      slots_[i] = token_class_.attr(kSlotNames[i]);
    for (std::size_t i = 0; i < reasons_.size(); ++i)
      reasons_[i] = i == 0 ? py::none() : text(kFinishReasonNames[i]);
  }

  [[nodiscard]] py::object build(const Lists& lists) const {
    const PausedCollector paused;
    const StandardFloatMode mode;  // or widening a denormal to a double may give 0
    const auto one = [this](const TokenLogprobs& logprobs) { return token(logprobs); };
    const auto several = [&](const std::vector<TokenLogprobs>& tokens) {
      return list_of(tokens, one);
    };
    const py::dict errors;
    for (const auto& [id, message] : lists.errors) errors[text(id)] = text(message);
    const py::dict prompts;
    for (const auto& [id, tokens] : lists.prompt_logprobs) {
      prompts[text(id)] = list_of(tokens, [&](const auto& scored) { return none_or(scored, one); });
    }
    return lists_class_(
        list_of(lists.req_ids, text), list_of(lists.sampled_token_ids, integers),
        list_of(lists.logprobs, [&](const auto& tokens) { return none_or(tokens, several); }),
        list_of(lists.finish_reasons,
                [&](FinishReason reason) { return reasons_.at(static_cast<std::size_t>(reason)); }),
        integers(lists.num_nans), errors, prompts);
  }

 private:
  static constexpr std::array kSlotNames = {
      "token_id", "logprob", "rank", "top", "named", "entropy", "kept_token_ids", "kept_overflow"};

  [[nodiscard]] py::object token(const TokenLogprobs& token) const {
    const py::object kept = none_or(token.kept_token_ids, integers);
    const std::array<py::object, kSlotNames.size()> values = {
        integer(token.token_id),
        real(token.logprob),
        integer(token.rank),
        pairs(token.top),
        pairs(token.named),
        none_or(token.entropy, real),
        token.kept_overflow ? cut_set_class_(kept) : kept,
        py::bool_(token.kept_overflow)};
    auto* type = reinterpret_cast<PyTypeObject*>(token_class_.ptr());
    py::object object = own(type->tp_alloc(type, 0));
    for (std::size_t i = 0; i < values.size(); ++i) {
      PyObject* slot = slots_[i].ptr();
      if (Py_TYPE(slot)->tp_descr_set(slot, object.ptr(), values[i].ptr()) != 0)
        throw py::error_already_set();
    }
    return object;
  }

  py::object lists_class_;
  py::object token_class_;
  py::object cut_set_class_;
  std::array<py::object, kSlotNames.size()> slots_;
  std::array<py::object, kFinishReasonNames.size()> reasons_;
};

}  // namespace

py::object lists_to_python(const Lists& lists) {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Builder> builder;
  return builder.call_once_and_store_result([] { return Builder(); }).get_stored().build(lists);
}

}  // namespace samedraw::python
