#include "bindings/module.h"

#include <pybind11/stl.h>

#include "samedraw/isa.h"
#include "sampling/support/refuse.h"

PYBIND11_MODULE(_C, module) {
  using namespace samedraw;          // NOLINT(google-build-using-namespace)
  using namespace samedraw::python;  // NOLINT(google-build-using-namespace)

  load_torch();
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          if (thrown) std::rethrow_exception(thrown);
        } catch (Interrupted& interrupted) {
          interrupted.error.restore();
        } catch (const std::invalid_argument& error) {
          const std::string_view type = error_type_of(error);
          if (type.empty()) throw;
          set_error(type, error.what());
        }
      });

  module.attr("version") = SAMEDRAW_VERSION;
  module.def("cuda_archs", cuda_archs);
  module.def("supported_isas", supported_isas);
  module.def("active_isa", active_isa);
  module.def("set_isa", [](py::handle name) { set_isa(text_from(name, {"isa", "a str"})); });
  module.def("plain_tensor",
             [](py::handle object, const char* name) { return plain_tensor(object, name); });

  bind_params(module);
  bind_output(module);
  bind_watermark(module);
  bind_runner(module);
  bind_stateless(module);
  bind_dp(module);
  bind_score(module);

  // Without this, pickle's protocols 0 and 1 instantiate pybind11's base class, which aborts.
  for (const auto& [name, type] : py::dict(module.attr("__dict__"))) {
    if (PyType_Check(type.ptr()) == 0) continue;
    const auto refuse_to_pickle = [](py::handle self) {
      throw py::type_error(concat("cannot pickle or copy a ", Py_TYPE(self.ptr())->tp_name));
    };
    type.attr("__reduce__") = py::cpp_function(refuse_to_pickle, py::is_method(type));
  }
}
