// derive_seed.
#include "samedraw/seeds.h"

#include <pybind11/stl.h>

#include <deque>

#include "bindings/module.h"

namespace samedraw::python {
namespace {

std::int64_t derive_seed_from(const py::tuple& given) {
  const Name name{"each part of a seed", "a str or a 64-bit integer"};
  std::deque<std::string> texts;
  std::vector<SeedPart> parts;
  for (const py::handle part : given) {
    if (py::isinstance<py::str>(part)) {
      parts.emplace_back(texts.emplace_back(text_from(part, name)));
    } else {
      parts.emplace_back(seed_from(part, name));
    }
  }
  return derive_seed(parts);
}

}  // namespace

void bind_seeds(py::module_& module) { module.def("derive_seed", derive_seed_from); }

}  // namespace samedraw::python
