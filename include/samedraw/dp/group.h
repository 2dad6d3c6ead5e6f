// Ranks that make the same calls, and that all fail together when one of them cannot go on.
#pragma once

#include <memory>
#include <string>

#include "samedraw/backend.h"
#include "samedraw/dp/collective.h"

namespace samedraw::dp {

// Defined inside the library.
class Channel;

// Whether a rank can go through with a call. A refusal is thrown as std::invalid_argument, and a
// failure as std::runtime_error.
enum class Status : std::uint8_t { ready, refused, failed };

// Counted since a group was made. Bytes are those that this rank sent to the others.
struct Traffic {
  std::int64_t rounds = 0;
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

struct GroupOptions {
  // Moves host memory. Headers and ids always go this way.
  std::shared_ptr<Collective> host;
  // Where outputs and logits are: by default the CPU. Only the group may use this backend.
  std::shared_ptr<Backend> backend = {};
  // Moves the backend's memory, if that is not the host's.
  std::shared_ptr<Collective> device = {};
  // The most that one rank may send another in a round. Every rank must have the same.
  std::size_t max_message_bytes = std::size_t{1} << 36;
  // Ranks with different ones refuse to work together. By default it is the library's.
  std::string version = {};
};

// One thread uses a group at a time. After a transport error or a damaged header, it refuses every
// call.
class Group {
 public:
  explicit Group(GroupOptions options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] const std::shared_ptr<Backend>& backend() const;
  [[nodiscard]] const Traffic& traffic() const;
  // The cudaStream_t that later calls use.
  void set_stream(void* stream);
  [[nodiscard]] void* stream() const;

  // Call this in place of a call that this rank cannot make. The other ranks' calls then throw
  // `error`. `error_type` may name a class in samedraw/errors.h.
  void abandon(std::string_view error, Status status = Status::refused,
               std::string_view error_type = {});

  // For the library's own calls.
  [[nodiscard]] Channel& channel() const { return *channel_; }

 private:
  std::unique_ptr<Channel> channel_;
};

}  // namespace samedraw::dp
