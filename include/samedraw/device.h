// Devices, their memory, and the threads that the CPU uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace samedraw {

using Bytes = std::vector<std::byte>;
using ByteSpan = std::span<const std::byte>;

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  // From "cpu", "cuda" or "cuda:1".
  static Device parse(std::string_view name);
  [[nodiscard]] std::string name() const;
  bool operator==(const Device&) const = default;
};

// A block of a backend's memory, aligned to at least 16 bytes. It may be dropped while work that
// uses it is still queued, and it may outlive the backend.
using Buffer = std::shared_ptr<std::byte>;

// The caller's memory on a backend's device. As with torch's allocator, a block must be safe to use
// on the stream that is current when it is taken, and to drop with work still queued on that one.
using Allocator = std::function<Buffer(std::size_t bytes)>;

// A point in a backend's work: on a GPU, a CUDA event. Null stands for the end of all its work so
// far.
using Event = std::shared_ptr<void>;

// Lets the CPU backend use the caller's threads.
struct ThreadPool {
  // How many threads there are now.
  std::function<int()> size;
  // Calls work(i) for each i below n, on up to n threads, and returns when all are done.
  std::function<void(int n, const std::function<void(int)>& work)> parallel_for;
};

// A pool of `size` threads, the calling one included, for programs that have none.
ThreadPool make_thread_pool(int size);

}  // namespace samedraw
