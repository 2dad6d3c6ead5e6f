// A stack and a saved context. Switching takes a few nanoseconds, where swapcontext would make a
// system call. The sanitizers are told of each switch when they are linked in.
#pragma once

#include <cstddef>

namespace harness {

class Fiber {
 public:
  // Stands for the calling thread.
  Fiber();
  // `entry` starts at the first switch and never returns. `index` staggers the stack in the cache.
  Fiber(void (*entry)(), std::size_t index);
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Suspends this fiber, which must be the running one. No happens-before edge is made.
  void switch_to(Fiber& next);
  // The first thing that `entry` calls.
  static void entered();

 private:
  void* stack_pointer_ = nullptr;
  void* mapping_ = nullptr;
  const void* stack_ = nullptr;
  std::size_t stack_bytes_ = 0;
  void* tsan_fiber_ = nullptr;
};

// Happens-before edges for ThreadSanitizer, which do nothing without it.
bool checks_races();
void release(void* token);
void acquire(void* token);

}  // namespace harness
