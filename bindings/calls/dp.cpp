// Groups of ranks, and the calls that move requests and outputs among them.
#include <pybind11/stl.h>

#include "bindings/module.h"
#include "bindings/torch/process_group.h"
#include "dp/group/channel.h"
#include "samedraw/dp/merged_batch.h"
#include "samedraw/dp/outputs.h"

namespace samedraw::python {
namespace {

using dp::Group;

// Calls `work` without the GIL, on torch's current stream.
template <class F>
auto released(Group& group, F work) {
  const WithoutGil scope(group.backend()->device());
  group.set_stream(scope.stream);
  return work();
}

struct ReqIdsPerRank {
  explicit ReqIdsPerRank(py::handle value) {
    for (const py::handle list :
         items_from(value, {"req_ids_per_rank", "a list of request ids for each rank"})) {
      ids.push_back(held.emplace_back(list).ids);
    }
  }

  std::vector<ReqIds> held;
  dp::ReqIdsPerRank ids;
};

std::shared_ptr<Group> make_group(py::handle host_group, py::handle device_group,
                                  py::handle device_name) {
  const Device device = Device::parse(text_from(device_name, {"device", "a str"}));
  const auto guard = select_device(device);
  dp::GroupOptions options{collective_from(host_group, {}), make_backend(device)};
  if (!options.backend->on_host()) options.device = collective_from(device_group, device);
  return std::make_shared<Group>(std::move(options));
}

std::optional<OutputHandle> gather(Group& group, const OutputHandle& handle, py::handle dst) {
  const std::optional<int> rank = optional_int32_from(dst, "dst");
  const OutputHandle::Reading out = handle.read();
  return released(group, [&] {
    std::optional<Output> all = dp::gather(group, *out, rank);
    return all ? for_torch(std::move(*all)) : all;
  });
}

OutputHandle scatter(Group& group, const OutputHandle* handle, py::handle req_ids_per_rank,
                     py::handle src, const std::vector<dp::RequestErrors>& errors_per_rank) {
  const int rank = int32_from(src, "src");
  const OutputHandle::Reading out = handle == nullptr ? nullptr : handle->read();
  const ReqIdsPerRank lists(out && rank == group.rank() ? req_ids_per_rank : py::tuple());
  return released(group, [&] {
    return for_torch(dp::scatter(group, out.get(), lists.ids, rank, errors_per_rank));
  });
}

dp::NewRequest new_request_from(std::string_view req_id, const py::tuple& request) {
  if (py::isinstance<py::str>(request[2])) refuse(request[2].cast<std::string>());
  return {std::string(req_id), token_ids_from(request[1], "prompt_token_ids", true),
          request[2].cast<const SamplingParams&>(), token_ids_from(request[3], "output_token_ids")};
}

// `added` holds tuples of `add_request`'s arguments. A str in place of the parameters says what is
// wrong with them.
dp::RankStep step_from(py::handle ids, py::handle drafts, const py::list& added, py::handle removed,
                       bool fail) {
  const ReqIds req_ids(ids);
  dp::RankStep step{{req_ids.ids.begin(), req_ids.ids.end()},
                    prepare_options_from(req_ids, drafts, py::none(), py::none()).draft_token_ids};
  for (const py::handle item : added) {
    const auto request = item.cast<py::tuple>();
    const std::string_view req_id = req_id_from(request[0]);
    try {
      step.added.push_back(new_request_from(req_id, request));
    } catch (const py::error_already_set& error) {
      if (!fail || !error.matches(PyExc_Exception)) throw;
      step.refused.emplace(req_id, error.what());
    } catch (const std::exception& error) {
      if (!fail) throw;
      step.refused.emplace(req_id, error.what());
    }
  }
  for (const py::handle id : items_from(removed, {"removed", "a list of request ids"})) {
    step.removed.emplace_back(req_id_from(id));
  }
  return step;
}

// The tuple that samedraw.dp.gather_requests makes a MergedBatch of. It takes the bitmask's words.
py::object batch_to_python(dp::MergedBatch& batch) {
  py::dict drafts_by_id;
  for (std::size_t i = 0; i < batch.req_ids.size(); ++i) {
    const TokenIds& own = batch.draft_token_ids[i];
    if (!own.empty()) drafts_by_id[py::cast(batch.req_ids[i])] = own;
  }
  py::object bitmask = py::none();
  if (const IntMatrix shape = batch.grammar_bitmask(); shape.rows > 0) {
    const auto words = std::make_shared<TokenIds>(std::move(batch.grammar_words));
    bitmask = tensor_over(Buffer(words, nullptr), words->data(), {shape.rows, shape.columns}, {});
  }
  return py::make_tuple(batch.req_ids, drafts_by_id, batch.req_ids_per_rank, batch.errors_per_rank,
                        bitmask);
}

py::object gather_requests(Group& group, Runner* runner, py::handle ids, py::handle drafts,
                           const py::list& added, py::handle removed, py::handle stride,
                           py::handle dst, py::handle grammar_bitmask, bool fail) {
  dp::RankStep step = step_from(ids, drafts, added, removed, fail);
  const Held<IntMatrix> grammar = ints_from(grammar_bitmask, "grammar_bitmask", {}, false);
  step.grammar_bitmask = grammar.view;
  if (runner != nullptr) {
    const py::object owner = py::cast(runner, py::return_value_policy::reference);
    for (dp::NewRequest& request : step.added) give_processors(request.params, owner);
  }
  const std::optional<int> rows = optional_int32_from(stride, "stride");
  const int rank = int32_from(dst, "dst");
  const Device device = runner == nullptr ? Device{} : runner->config().device;
  void* stream = current_stream(device);
  std::optional<dp::MergedBatch> batch = released(group, [&] {
    const auto guard = select_device(device);
    std::unique_lock<std::recursive_mutex> held;
    if (runner != nullptr) held = runner->hold_stream(stream);
    return dp::gather_requests(group, runner, step, rows, rank,
                               fail ? dp::OnError::fail : dp::OnError::raise);
  });
  return batch ? batch_to_python(*batch) : py::none();
}

OutputHandle merge(const std::vector<const OutputHandle*>& handles) {
  std::vector<OutputHandle::Reading> held;
  std::vector<Output> parts;
  parts.reserve(handles.size());
  for (const OutputHandle* handle : handles) parts.push_back(*held.emplace_back(handle->read()));
  const Device device = parts.empty() ? Device{} : parts[0].backend->device();
  const auto guard = select_device(device);
  return for_torch(dp::merge(parts, current_stream(device)));
}

py::list split(const OutputHandle& handle, py::handle req_ids_per_rank) {
  const ReqIdsPerRank lists(req_ids_per_rank);
  const OutputHandle::Reading out = handle.read();
  const Device device = out->backend->device();
  const auto guard = select_device(device);
  py::list parts;
  for (Output& part : dp::split(*out, lists.ids, current_stream(device)))
    parts.append(OutputHandle(for_torch(std::move(part))));
  return parts;
}

// A round that fails on every rank unless all give the same values under these names.
void agree(Group& group, const char* call,
           const std::vector<std::pair<std::string, std::string>>& values) {
  group.channel().exchange(call, [&](dp::Round& round) {
    for (const auto& [name, value] : values) round.agree(name.c_str(), value);
  });
}

// A context manager that holds a group's `threading.Lock` around another context manager. In
// Python, Ctrl-C could come just after the lock is taken, and leave nothing to release it.
class Turn {
 public:
  Turn(py::object lock, py::object inner) : lock_(std::move(lock)), inner_(std::move(inner)) {}

  void enter() {
    if (!lock_.attr("acquire")(false).cast<bool>())
      throw std::runtime_error(
          "the group is in another call: ranks must make their calls in one order");
    Held held(lock_.ptr());
    inner_.attr("__enter__")();
    held_ = std::move(held);
  }

  py::object exit(const py::args& error) {
    const Held held = std::move(held_);
    return inner_.attr("__exit__")(*error);
  }

 private:
  struct Release {
    void operator()(PyObject* lock) const {
      const py::error_scope pending;
      Py_XDECREF(PyObject_CallMethod(lock, "release", nullptr));
    }
  };
  using Held = std::unique_ptr<PyObject, Release>;

  py::object lock_;
  py::object inner_;
  Held held_;
};

}  // namespace

void bind_dp(py::module_& module) {
  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init(&make_group))
      .def("traffic",
           [](const Group& group) {
             const dp::Traffic& traffic = group.traffic();
             return std::tuple(traffic.rounds, traffic.collectives, traffic.bytes);
           })
      .def(
          "abandon",
          [](Group& group, const std::string& error, bool refused, const std::string& error_type) {
            group.abandon(error, refused ? dp::Status::refused : dp::Status::failed, error_type);
          },
          py::call_guard<py::gil_scoped_release>())
      .def("gather", gather)
      .def("gather_requests", gather_requests)
      .def("scatter", scatter);
  py::class_<Turn>(module, "Turn")
      .def(py::init<py::object, py::object>())
      .def("__enter__", &Turn::enter)
      .def("__exit__", &Turn::exit);
  module.def("agree", agree, py::call_guard<py::gil_scoped_release>());
  module.def("merge", merge);
  module.def("split", split);
}

}  // namespace samedraw::python
