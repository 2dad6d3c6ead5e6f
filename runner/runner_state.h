// The parts of a `Runner`.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "runner/steps/proposer.h"
#include "runner/steps/stepper.h"
#include "sampling/support/refuse.h"

namespace samedraw {

// A mutex that throws instead of deadlocking if its holder locks it again, as a logits processor
// that calls its own runner would.
class NonReentrantMutex {
 public:
  void lock() {
    if (holder_ == std::this_thread::get_id())
      refuse("a logits processor cannot call its own runner");
    mutex_.lock();
    holder_ = std::this_thread::get_id();
  }

  void unlock() {
    holder_ = std::thread::id();
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
};

struct Runner::State {
  explicit State(RunnerConfig given);

  RunnerConfig config;
  std::shared_ptr<Backend> backend;
  TrimGuard trim{*backend};
  ScratchBudget scratch{config.vocab_size, *backend};
  RequestTable requests{config, backend, scratch};
  Stepper stepper{config, backend, requests, scratch};
  // For a sharded runner: samples this rank's own requests in the middle of `stepper`'s step.
  Stepper part_stepper{config, backend, requests, scratch};
  Proposer proposer{config, backend, requests, scratch};
  NonReentrantMutex mutex;
  std::recursive_mutex stream_holder;  // see `hold_stream`
};

}  // namespace samedraw
