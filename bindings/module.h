// The parts of the extension module samedraw._C. The Python package wraps them.
#pragma once

#include "bindings/calls/output_handle.h"
#include "bindings/convert/token_ids.h"
#include "bindings/convert/values.h"
#include "bindings/torch/pinned_storages.h"
#include "bindings/torch/tensors.h"

namespace samedraw::python {

void bind_params(py::module_& module);
void bind_output(py::module_& module);
void bind_watermark(py::module_& module);
void bind_runner(py::module_& module);
void bind_stateless(py::module_& module);
void bind_score(py::module_& module);
void bind_dp(py::module_& module);

// From the dict that samedraw.runner.runner_options makes.
RunnerConfig config_from(const py::dict& options);
// From `draft_token_ids` (None, a mapping or a tensor), `num_drafts` and `logprobs_width`.
PrepareOptions prepare_options_from(const ReqIds& req_ids, py::handle drafts, py::handle num_drafts,
                                    py::handle logprobs_width);

// Each row's parameters. `columns` maps some fields to a list with a value for each row. `own` has
// a dict of fields for each row, which takes precedence. None is a field's default. A row with a
// bad value gets a message in `failed_rows`, and keeps only its `logprobs`, which shape the output.
std::vector<SamplingParams> params_from_columns(const py::dict& columns, const py::list& own,
                                                std::map<int, std::string>& failed_rows);

// Calls `callable(prompt ids, output ids, row)`, taking the GIL as it needs to.
LogitsProcessor processor_from(py::handle callable);
// Calls `callable(rows)`, which must outlive the result. Empty for None.
BatchProcessor batch_processor_from(py::handle callable, Device device);
// A callable may refer back to the Python object that holds it. This lets the garbage collector see
// such a cycle: `params` gets new references to its callables, which count as `owner`'s. The class
// of `owner` must be made with `owns_processors`, and no copy of the processors may outlive it.
void give_processors(SamplingParams& params, py::handle owner);
py::custom_type_setup owns_processors();

// Carries KeyboardInterrupt and the like out of a logits processor, past the code that would fail
// only its request.
struct Interrupted {
  py::error_already_set error;
};

// Puts a GPU's results in torch's memory, as a step's are, so that `record_stream` protects them.
Output for_torch(Output out);

// A samedraw.Lists.
py::object lists_to_python(const Lists& lists);

}  // namespace samedraw::python
