// The inside of a `Group`: the rounds and transfers that the calls of dp/ are made of.
#pragma once

#include "dp/group/round.h"

namespace samedraw::dp {

class Channel {
 public:
  explicit Channel(GroupOptions options);

  // Runs `prepare`, then returns the payload that each rank sent to this one. If `prepare` throws
  // on any rank, or ranks differ in `call` or in a value that they must agree on, every rank throws
  // and names the cause. It takes one collective for the headers, one more if host memory does not
  // fit in their frames, and one for a GPU's memory. It never waits for the GPU.
  std::vector<Payload> exchange(std::string_view call, const std::function<void(Round&)>& prepare);

  // Moves the backend's memory, in sizes that every rank knows. Returns a new buffer with what
  // came, unless the caller gives `received`, as it must when a graph captures the call.
  Buffer all_to_all(std::span<const ByteSpan> sends, std::span<const std::size_t> received_bytes,
                    std::byte* received = nullptr);
  // From now on a transfer may come with no round before it: see `Transfer::sizes_unchecked`.
  void allow_unchecked_sizes() { sizes_unchecked_ = true; }

  // Refuses a rank that is not in the group.
  void check_rank(const char* name, int rank) const;
  // Throws after a transport error or a damaged header.
  void check_in_touch() const;

  // See `Group::abandon`.
  void abandon(std::string_view error, Status status, std::string_view error_type = {});

 private:
  friend class Group;

  [[nodiscard]] int rank() const { return options_.host->rank(); }
  [[nodiscard]] int size() const { return options_.host->size(); }
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const { return options_.backend; }

  Buffer transfer(bool on_device, std::span<const ByteSpan> sends,
                  std::span<const std::size_t> received_bytes, std::byte* received = nullptr);
  // Runs `prepare`, and returns this rank's header. If `prepare` throws, the header has the error.
  Header prepare_round(Round& round, std::string_view call,
                       const std::function<void(Round&)>& prepare);
  Buffer swap_frames(const Bytes& frames);
  // Throws the error for a disagreement. If the headers cut the values short, another round first
  // fetches them whole.
  [[noreturn]] void explain(const Disagreement& found, std::span<const Claim> claims);

  GroupOptions options_;
  std::shared_ptr<Backend> host_memory_;
  void* stream_ = nullptr;
  bool sizes_unchecked_ = false;
  Traffic traffic_;
  std::string failure_;  // why the group can no longer be used, if so
};

}  // namespace samedraw::dp
