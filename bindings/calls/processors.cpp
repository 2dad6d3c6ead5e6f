// Python callables as logits processors.
#include <pybind11/stl.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "bindings/module.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// What a processor returned, as a plain tensor of the shape `wanted`. `it` names the processor.
py::object checked_result(const py::object& result, const py::tuple& wanted, const char* it,
                          const char* result_name, const char* what) {
  if (!is_tensor(result)) refuse(it, " must return a tensor, got ", Py_TYPE(result.ptr())->tp_name);
  py::object plain = plain_tensor(result, result_name);
  if (const py::object shape = plain.attr("shape"); !shape.equal(wanted)) {
    refuse(it, " must return ", what, " of shape ", std::string(py::str(py::list(wanted))),
           ", got ", std::string(py::str(py::list(shape))));
  }
  return plain;
}

void call(const py::object& callable, IdSpan prompt, IdSpan output, std::span<float> row) {
  // The callable may keep the tensor that it gets, so it gets a copy of the row.
  const Buffer copy = torch_memory({}, row.size_bytes());
  std::ranges::copy(row, as<float>(copy));
  const py::object given = tensor_over(copy, as<float>(copy), {std::ssize(row)}, {});
  py::object result = callable(TokenIds(prompt.begin(), prompt.end()),
                               TokenIds(output.begin(), output.end()), given);
  result = checked_result(result, py::make_tuple(row.size()), "it", "its result", "a row");
  const py::object matrix = result.attr("float")().attr("cpu")().attr("unsqueeze")(0);
  const Held<Logits> edited = logits_from(matrix, {}, static_cast<int>(row.size()));
  std::copy_n(static_cast<const float*>(edited.view.data), row.size(), row.begin());
}

// The references to callables that each Python object holds. The GIL guards it. It is never
// destroyed, since processors may be dropped while the process exits.
auto& references_by_owner() {
  static auto* const all = new std::unordered_map<PyObject*, std::unordered_set<py::object*>>();
  return *all;
}

// All copies share one reference to the callable, so copying needs no GIL.
class PythonProcessor {
 public:
  PythonProcessor(py::handle callable, py::handle owner)
      : callable_(new py::object(py::reinterpret_borrow<py::object>(callable)),
                  [owner](py::object* reference) {
                    const py::gil_scoped_acquire gil;
                    auto& references = references_by_owner()[owner.ptr()];
                    references.erase(reference);
                    if (references.empty()) references_by_owner().erase(owner.ptr());
                    delete reference;
                  }) {
    references_by_owner()[owner.ptr()].insert(callable_.get());
  }

  [[nodiscard]] py::handle callable() const { return *callable_; }

  void operator()(IdSpan prompt, IdSpan output, std::span<float> row) const {
    const py::gil_scoped_acquire gil;
    std::optional<std::string> failure;
    try {
      call(*callable_, prompt, output, row);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw Interrupted{error};
      const std::string message = text_from(py::str(error.value()), {"a message"});
      failure = concat(Py_TYPE(error.value().ptr())->tp_name, ": ", message);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    // If the step's logits were freed, the other requests' rows are gone too, and the whole call
    // fails.
    if (PinnedStorages::any_moved()) {
      PyErr_SetString(PyExc_RuntimeError,
                      "a logits processor freed or resized the memory of the step's own tensors");
      throw Interrupted{py::error_already_set()};
    }
    if (failure) throw std::runtime_error(escape_nuls(*failure));
  }

 private:
  std::shared_ptr<py::object> callable_;
};

int visit_processors(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const auto found = references_by_owner().find(self);
  if (found == references_by_owner().end()) return 0;
  for (const py::object* reference : found->second) Py_VISIT(reference->ptr());
  return 0;
}

}  // namespace

LogitsProcessor processor_from(py::handle callable) { return PythonProcessor(callable, {}); }

BatchProcessor batch_processor_from(py::handle callable, Device device) {
  if (callable.is_none()) return {};
  if (PyCallable_Check(callable.ptr()) == 0)
    Name{"batch_processor", "a callable"}.wrong_type(callable);
  return [callable, device](const EditedRows& rows) {
    const py::gil_scoped_acquire gil;
    // This hides that the memory may be torch's own. A tensor that shared its storage could free
    // it.
    const Buffer lent(std::make_shared<Buffer>(rows.buffer), rows.buffer.get());
    // A new tensor each time, since the callable may reshape the one it gets or set its storage.
    const auto view = [&] {
      return tensor_over(lent, rows.data(), {rows.rows, rows.vocab_size}, device);
    };
    const py::object own = view();
    const py::object result = checked_result(callable(view()), own.attr("shape"), "batch_processor",
                                             "batch_processor's result", "a tensor");
    if (!result.attr("is_floating_point")().cast<bool>()) {
      throw py::type_error(concat("batch_processor must return floats, got ",
                                  std::string(py::str(result.attr("dtype")))));
    }
    // A result that is the rows themselves, changed in place, needs no copy.
    const auto offset =
        address_of(result).cast<std::uintptr_t>() - reinterpret_cast<std::uintptr_t>(rows.data());
    if (offset == 0 && result.attr("is_contiguous")().cast<bool>() &&
        result.attr("dtype").is(own.attr("dtype")) && !result.attr("is_neg")().cast<bool>())
      return;
    const bool overlaps = offset < sizeof(float) * rows.rows * rows.vocab_size;
    const py::object values = result.attr("detach")();
    own.attr("copy_")(overlaps ? values.attr("clone")() : values);
  };
}

void give_processors(SamplingParams& params, py::handle owner) {
  for (LogitsProcessor& processor : params.logits_processors)
    processor = PythonProcessor(processor.target<PythonProcessor>()->callable(), owner);
}

// There is no tp_clear: every cycle also runs through a Python wrapper, which the collector clears.
py::custom_type_setup owns_processors() {
  return py::custom_type_setup([](PyHeapTypeObject* type) {
    type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type->ht_type.tp_traverse = visit_processors;
  });
}

}  // namespace samedraw::python
