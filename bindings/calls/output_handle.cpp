#include "bindings/calls/output_handle.h"

#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// Waits until `enter`, which runs under the lock, returns true. The lock is dropped before the GIL
// is taken back, or a thread that has the GIL could wait for the lock for ever.
template <class F>
void wait_to(std::unique_lock<std::mutex> lock, std::condition_variable& left, F enter) {
  if (enter()) return;
  const pybind11::gil_scoped_release no_gil;
  left.wait(lock, enter);
  lock.unlock();
}

}  // namespace

OutputHandle::Reading OutputHandle::read() const {
  std::unique_lock lock(users_->mutex);
  ++users_->readers;
  wait_to(std::move(lock), users_->left, [this] {
    return users_->writer == std::thread::id() || users_->writer == std::this_thread::get_id();
  });
  return {&output_, EndRead{this}};
}

OutputHandle::Writing OutputHandle::write() {
  std::unique_lock lock(users_->mutex);
  if (users_->writer == std::this_thread::get_id())
    refuse("a logits processor cannot overwrite the out of its own step");
  wait_to(std::move(lock), users_->left, [this] {
    if (users_->readers > 0 || users_->writer != std::thread::id()) return false;
    users_->writer = std::this_thread::get_id();
    return true;
  });
  return {&output_, EndWrite{this}};
}

void OutputHandle::EndRead::operator()(const Output* /*output*/) const {
  const std::scoped_lock lock(handle->users_->mutex);
  --handle->users_->readers;
  handle->users_->left.notify_all();
}

void OutputHandle::EndWrite::operator()(Output* /*output*/) const {
  const std::scoped_lock lock(handle->users_->mutex);
  handle->users_->writer = std::thread::id();
  handle->users_->left.notify_all();
}

}  // namespace samedraw::python
