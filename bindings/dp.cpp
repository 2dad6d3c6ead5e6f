// Groups of ranks, and the calls that move outputs among them.
#include "bindings/dp.h"

#include <pybind11/stl.h>

#include "dp/outputs.h"

namespace samedraw::python {
namespace {

using dp::Group;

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
                                  const std::string& device_name) {
  const Device device = Device::parse(device_name);
  dp::GroupOptions options{collective_from(host_group, {}), make_backend(device)};
  if (device.kind != Device::Kind::cpu) options.device = collective_from(device_group, device);
  return std::make_shared<Group>(std::move(options));
}

// Outputs are taken by value: another thread may overwrite the caller's once the GIL is released.
std::optional<Output> gather(Group& group, Output out, py::handle dst) {
  const auto rank = dst.is_none() ? std::nullopt : std::optional(int32_from(dst, "dst"));
  return released(group, [&, held = std::move(out)] { return dp::gather(group, held, rank); });
}

Output scatter(Group& group, std::optional<Output> out, py::handle req_ids_per_rank,
               py::handle src) {
  const int rank = int32_from(src, "src");
  const ReqIdsPerRank lists(out && rank == group.rank() ? req_ids_per_rank : py::tuple());
  return released(group,
                  [&] { return dp::scatter(group, out ? &*out : nullptr, lists.ids, rank); });
}

Output merge(const std::vector<Output>& parts) {
  return dp::merge(parts, parts.empty() ? nullptr : current_stream(parts[0].backend->device()));
}

std::vector<Output> split(const Output& out, py::handle req_ids_per_rank) {
  return dp::split(out, ReqIdsPerRank(req_ids_per_rank).ids, current_stream(out.backend->device()));
}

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
          [](Group& group, const std::string& error, bool refused) {
            group.abandon(error, refused ? dp::Status::refused : dp::Status::failed);
          },
          py::call_guard<py::gil_scoped_release>())
      .def("gather", gather)
      .def("scatter", scatter);
  module.def("merge", merge);
  module.def("split", split);
}

}  // namespace samedraw::python
