// Runs CUDA source on the CPU. With this folder on the include path, <cuda_runtime.h> is a stand-in
// whose kernels run as fibers. This header holds the controls that a real device does not have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace harness {

// The order in which blocks, warps and lanes get their turn. A warp runs from one barrier to the
// next before another starts, which is the widest skew that a device could show.
enum class Order { kForward, kReversed, kShuffled };

// Fills new device, pinned and shared memory. As a float it is NaN, and as an index it is far out.
inline constexpr unsigned char kPoison = 0xff;

struct Settings {
  Order order = Order::kForward;
  int devices = 1;
  int multiprocessors = 2;
  std::size_t shared_bytes_per_multiprocessor = 228 << 10;
  int compute_major = 9;  // the kernels were built for 8 and later
  // Off lets a caller that takes the device for a CPU read what is allocated from now on.
  bool hide_device_memory = true;
  // Flips a bit in each copy to the host, like a device that computes differently.
  bool corrupt_downloads = false;
  // A kernel whose launches do nothing, like one that was miscompiled.
  const void* idle_kernel = nullptr;
  std::size_t memory_limit = std::size_t{16} << 30;
};

struct Counters {
  std::int64_t launches = 0;
  std::int64_t overlapping_launches = 0;
  std::int64_t copies = 0;
  std::int64_t allocations = 0;  // and frees, except from a pool
  std::int64_t host_waits = 0;   // calls that could block on the device
  std::int64_t barriers = 0;     // counted once per block
  std::int64_t live_bytes = 0;   // device memory
  std::uint32_t contexts = 0;    // a bit for each device that was selected
};

Settings& settings();
Counters& counters();

// Lets one of the caller's own arrays play the part of a device tensor, until `reset`.
void lend(const void* start, std::size_t bytes);
// The allocation or loan that holds an address, or nothing if a kernel must not touch it. Without
// `hide_device_memory`, all pageable memory counts as lent.
std::span<std::byte> device_memory_at(std::uintptr_t address);

// Why the device failed, or nothing. As on a device, a failure sticks to every later call.
std::string fault();

// Finishes queued work, forgets any failure, and restores the default settings.
void reset();

}  // namespace harness
