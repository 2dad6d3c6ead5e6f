// Watermark. A caller may pass the secret key as the wrong argument, so no error here quotes a
// value.
#include "samedraw/watermark.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// `given` has all of the Python class's keywords.
Watermark read_watermark(const py::dict& given) {
  const auto read = [&](const char* keyword, const char* allowed, auto from) {
    const std::string name = concat("a watermark's ", keyword);
    return from(given[keyword], Name{.name = name.c_str(), .allowed = allowed, .secret = true});
  };
  const auto has = [&](const char* keyword) { return !given[keyword].is_none(); };
  const auto integer = [&](const char* keyword) {
    return static_cast<int>(
        std::clamp<Int>(read(keyword, "an integer", int_from), INT32_MIN, INT32_MAX));
  };
  const auto key = [&](const char* keyword) {
    return read(keyword, "an integer in [0, 2^64)", [](py::handle value, Name name) {
      const Seed number = seed_from(value, name);
      if (number < 0 || number > UINT64_MAX) name.wrong_value(value);
      return static_cast<std::uint64_t>(number);
    });
  };
  Watermark watermark{.key = key("key"),
                      .scheme = parse_watermark_scheme(read("scheme", "a str", text_from)),
                      .context_width = integer("context_width"),
                      .search_prompt = read("search_prompt", "true or false", bool_from),
                      .max_probability = read("max_probability", "a number", float_from)};
  if (has("max_history")) watermark.max_history = integer("max_history");
  if (has("second_key")) watermark.second_key = key("second_key");
  if (has("alpha")) watermark.alpha = read("alpha", "a number", float_from);
  watermark.validate();
  return watermark;
}

py::tuple detect(const Watermark& watermark, py::handle token_ids, py::handle prompt_token_ids) {
  const TokenIds ids = token_ids_from(token_ids, "token_ids");
  const TokenIds prompt = token_ids_from(prompt_token_ids, "prompt_token_ids", true);
  const Detection found = [&] {
    const py::gil_scoped_release no_gil;
    return watermark.detect(ids, prompt);
  }();
  return py::make_tuple(found.score, found.num_contexts, found.p_value);
}

}  // namespace

void bind_watermark(py::module_& module) {
  py::class_<Watermark>(module, "Watermark")
      .def(py::init(&read_watermark))
      .def_readonly("key", &Watermark::key)
      .def_readonly("second_key", &Watermark::second_key)
      .def("completions_differ", &Watermark::completions_differ)
      .def("detect", detect);
}

}  // namespace samedraw::python
