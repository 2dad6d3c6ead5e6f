// An output that Python's threads share. A step with `out=` overwrites it without the GIL, so
// readers and that step take turns.
#pragma once

#include <pybind11/pybind11.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "samedraw/output.h"

namespace samedraw::python {

// Both kinds of access are taken with the GIL, and release it if they have to wait. A thread that
// has access may read again, as a logits processor does that looks at its step's `out`.
class OutputHandle {
 public:
  struct EndRead {
    const OutputHandle* handle;
    void operator()(const Output* output) const;
  };
  struct EndWrite {
    const OutputHandle* handle;
    void operator()(Output* output) const;
  };
  using Reading = std::unique_ptr<const Output, EndRead>;
  using Writing = std::unique_ptr<Output, EndWrite>;

  OutputHandle(Output output) : output_(std::move(output)) {}  // NOLINT(*-explicit-*)

  [[nodiscard]] Reading read() const;
  [[nodiscard]] Writing write();

 private:
  struct Users {
    std::mutex mutex;
    std::condition_variable left;
    int readers = 0;  // those that wait count too, so that a loop of steps cannot starve them
    std::thread::id writer;
  };

  Output output_;
  std::unique_ptr<Users> users_ = std::make_unique<Users>();
};

}  // namespace samedraw::python
