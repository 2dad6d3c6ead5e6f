#include "bindings/torch/process_group.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "samedraw/dp/split_collective.h"

namespace samedraw::python {
namespace {

std::string backend_of(py::handle group, Device device) {
  const py::object name_of = py::module_::import("samedraw.dp.group").attr("backend_name");
  return name_of(group, device.name()).cast<std::string>();
}

py::object all_to_all_of(py::handle group, bool in_pieces) {
  if (in_pieces) return group.attr("alltoall");
  const char* since_2_13 = "all_to_all_single";
  return group.attr(py::hasattr(group, since_2_13) ? since_2_13 : "alltoall_base");
}

// A transfer runs no Python bytecode, only compiled functions. So no signal handler, such as that
// of Ctrl-C, can run between two transfers of one call.
class PythonCollective final : public dp::SplitCollective {
 public:
  PythonCollective(py::handle group, Device device)
      : is_gloo_(device.kind == Device::Kind::cpu && backend_of(group, device) == "gloo"),
        in_pieces_(backend_of(group, device) == "nccl"),
        rank_(group.attr("rank")().cast<int>()),
        size_(group.attr("size")().cast<int>()),
        device_(device),
        all_to_all_(all_to_all_of(group, in_pieces_)),
        options_(py::module_::import("torch.distributed").attr("AllToAllOptions")()),
        cat_(py::module_::import("torch").attr("cat")) {
    options_.attr("asyncOp") = false;  // NCCL then runs on the current stream, and returns no work
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

 private:
  [[nodiscard]] bool is_gloo() const override { return is_gloo_; }

  void exchange(const Split& split) override {
    const py::gil_scoped_acquire gil;
    try {
      py::object work = in_pieces_ ? exchange_pieces(split) : exchange_joined(split);
      if (!work.is_none()) work.attr("wait")();
      if (device_.kind == Device::Kind::cpu) last_work_ = std::move(work);
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw Interrupted{error};
      throw std::runtime_error(py::str(error.value()));
    }
  }

  [[nodiscard]] py::object exchange_pieces(const Split& split) const {
    return all_to_all_(views(split.received_pieces()), views(split.sent_pieces), options_);
  }

  [[nodiscard]] py::object exchange_joined(const Split& split) const {
    const py::list runs = views(split.sent);
    const py::object sent = runs.size() == 1 ? py::object(runs[0]) : cat_(runs);
    return all_to_all_(view(split.received), sent, split.received_bytes, split.sent_bytes,
                       options_);
  }

  [[nodiscard]] py::list views(std::span<const ByteSpan> pieces) const {
    py::list tensors;
    for (const ByteSpan piece : pieces) tensors.append(view(piece));
    return tensors;
  }

  [[nodiscard]] py::object view(ByteSpan bytes) const {
    const std::int64_t size = std::ssize(bytes);
    return tensor_over({}, const_cast<std::byte*>(bytes.data()), kByte, {&size, 1}, device_);
  }

  bool is_gloo_;
  bool in_pieces_;
  int rank_;
  int size_;
  Device device_;
  py::object all_to_all_;
  py::object options_;
  py::object cat_;
  // Kept so that Gloo's thread does not drop the last reference to its tensors. That needs the GIL,
  // and taking it aborts a process that is exiting.
  py::object last_work_;
};

}  // namespace

std::shared_ptr<dp::Collective> collective_from(py::handle process_group, Device device) {
  return {new PythonCollective(process_group, device), [](dp::Collective* collective) {
            const py::gil_scoped_acquire gil;
            delete collective;
          }};
}

}  // namespace samedraw::python
