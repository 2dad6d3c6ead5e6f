// Runs one grid, a block at a time and a fiber per thread.
#pragma once

#include <cstddef>

#include "harness.h"
#include "intrinsics.h"

namespace harness {

inline constexpr unsigned kMaxThreads = 1024;
inline constexpr std::size_t kMaxSharedBytes = 99 << 10;

struct Grid {
  dim3 blocks;
  unsigned threads;  // a multiple of 32
  std::size_t shared_bytes;
  Order order;
  void (*thread)(const void* context);
  const void* context;
};

struct GridResult {
  const char* fault;  // null if every thread returned
  std::int64_t barriers;
};

GridResult run_grid(const Grid& launched);

}  // namespace harness
