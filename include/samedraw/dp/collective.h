// All that samedraw asks of a transport.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <utility>

#include "samedraw/device.h"

namespace samedraw::dp {

// One rank's side of an all-to-all of bytes. Each list has an element per rank, this one included.
struct Transfer {
  // What goes to each rank. Pieces may be empty, and may be the same bytes.
  std::span<const ByteSpan> sends;
  // Gets each rank's piece, one straight after another.
  std::byte* received;
  std::span<const std::size_t> received_bytes;
  // The cudaStream_t to order the transfer on, when the memory is a GPU's.
  void* stream = nullptr;
  // Set if the ranks have not compared their calls, so a rank that has drifted may send an
  // unexpected size. The transport should then throw, or deliver as much as fits, and not end the
  // process.
  bool sizes_unchecked = false;
};

class Collective {
 public:
  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  // Every rank calls this, with sizes that match. In host memory it returns when the bytes are
  // there, and throws if a rank is gone. On a GPU it only queues the transfer.
  virtual void all_to_all(const Transfer& transfer) = 0;
};

// For an engine that has a transport of its own, such as MPI or shared memory.
class CallbackCollective final : public Collective {
 public:
  CallbackCollective(int rank, int size, std::function<void(const Transfer&)> all_to_all)
      : rank_(rank), size_(size), all_to_all_(std::move(all_to_all)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  void all_to_all(const Transfer& transfer) override { all_to_all_(transfer); }

 private:
  int rank_;
  int size_;
  std::function<void(const Transfer&)> all_to_all_;
};

}  // namespace samedraw::dp
