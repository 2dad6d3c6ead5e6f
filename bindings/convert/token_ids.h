// Reads token ids from lists, and straight from the memory of arrays and tensors.
#pragma once

#include "bindings/convert/values.h"

namespace samedraw::python {

std::int32_t token_id_from(py::handle value, Name name);
// None is empty. A prompt's ids may be of any size: those beyond int32 become -1.
TokenIds token_ids_from(py::handle value, Name name, bool prompt = false);
// For an argument that is not a parameter.
TokenIds token_ids_from(py::handle value, const char* name, bool prompt = false);
// From a list of such lists, or from the rows of a matrix.
TokenLists token_lists_from(py::handle value, Name name, bool prompt = false);

}  // namespace samedraw::python
