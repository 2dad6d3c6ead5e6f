// A collective over a torch process group: Gloo, NCCL or any other backend with an all-to-all.
// It is all in this header, so it builds against the caller's libtorch.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/version.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "samedraw/dp/split_collective.h"

namespace samedraw::dp {

// Moves the memory of `device`. On a GPU the transfer's stream must be torch's current one.
class C10dCollective final : public SplitCollective {
 public:
  C10dCollective(c10::intrusive_ptr<c10d::ProcessGroup> group, c10::Device device)
      : group_(std::move(group)), options_(at::TensorOptions(at::kByte).device(device)) {}

  [[nodiscard]] int rank() const override { return group_->getRank(); }
  [[nodiscard]] int size() const override { return group_->getSize(); }

 private:
  [[nodiscard]] std::string backend() const {
    return group_->getBackend(options_.device().type())->getBackendName();
  }

  [[nodiscard]] bool is_gloo() const override {
    return options_.device().is_cpu() && backend() == "gloo";
  }

  void exchange(const Split& split) override {
    c10d::AllToAllOptions options;
    options.asyncOp = false;  // NCCL then runs on the current stream, and returns no work
    const c10::intrusive_ptr<c10d::Work> work =
        backend() == "nccl" ? exchange_pieces(split, options) : exchange_joined(split, options);
    if (work) work->wait();
  }

  c10::intrusive_ptr<c10d::Work> exchange_pieces(const Split& split,
                                                 const c10d::AllToAllOptions& options) {
    std::vector<at::Tensor> sent = views(split.sent_pieces);
    std::vector<at::Tensor> received = views(split.received_pieces());
    return group_->alltoall(received, sent, options);
  }

  c10::intrusive_ptr<c10d::Work> exchange_joined(const Split& split,
                                                 const c10d::AllToAllOptions& options) {
    const std::vector<at::Tensor> runs = views(split.sent);
    at::Tensor sent = runs.size() == 1 ? runs[0] : at::cat(runs);
    at::Tensor received = view(split.received);
    std::vector<std::int64_t> sent_bytes = split.sent_bytes;
    std::vector<std::int64_t> received_bytes = split.received_bytes;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
    return group_->all_to_all_single(received, sent, received_bytes, sent_bytes, options);
#else
    return group_->alltoall_base(received, sent, received_bytes, sent_bytes, options);
#endif
  }

  [[nodiscard]] std::vector<at::Tensor> views(std::span<const ByteSpan> pieces) const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(pieces.size());
    for (const ByteSpan piece : pieces) tensors.push_back(view(piece));
    return tensors;
  }

  [[nodiscard]] at::Tensor view(ByteSpan bytes) const {
    if (bytes.empty()) return at::empty({0}, options_);
    return at::from_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)}, options_);
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  at::TensorOptions options_;
};

}  // namespace samedraw::dp
