// A library that pytest loads to put the CUDA backend, under the harness, behind device "cpu". So
// the Python tests' own tensors play the part of device memory.
#include <cuda_runtime.h>

#include "harness.h"
#include "sampling/cuda/host/status.h"
#include "sampling/device/backend.h"
#include "sampling/device/test_hook.h"
#include "sampling/support/float_mode.h"

namespace samedraw {
namespace {

// Finishes each call that reads or writes the caller's tensors before it returns.
class HarnessBackend final : public Backend {
 public:
  [[nodiscard]] Device device() const override { return {}; }
  [[nodiscard]] bool on_host() const override { return false; }

  Buffer allocate(std::size_t bytes) override { return gpu_->allocate(bytes); }
  void upload(void* to, const void* from, std::size_t bytes) override {
    gpu_->upload(to, from, bytes);
    finish();
  }
  void download(void* to, const void* from, std::size_t bytes) override {
    gpu_->download(to, from, bytes);
  }
  void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                 std::size_t bytes, std::size_t rows) override {
    gpu_->copy_rows(to, to_pitch, from, from_pitch, bytes, rows);
    finish();
  }
  void copy_all(std::span<const Copy> copies) override {
    gpu_->copy_all(copies);
    finish();
  }
  void fill(void* to, std::uint32_t word, std::size_t words) override {
    gpu_->fill(to, word, words);
    finish();
  }
  void reserve(const ScratchNeeds& needs) override { gpu_->reserve(needs); }
  void shrink(const ScratchNeeds& needs) noexcept override { gpu_->shrink(needs); }
  [[nodiscard]] std::size_t scratch_bytes() const override { return gpu_->scratch_bytes(); }

  void run(const StepJob& job) override { run_now(job); }
  void run(const ScoreJob& job) override { run_now(job); }
  void run(const ScoreMergeJob& job) override { run_now(job); }
  void run(const GradientJob& job) override { run_now(job); }
  void run(const ShardJob& job) override { run_now(job); }
  void run(const AppendJob& job) override { run_now(job); }
  void run(const TruncateJob& job) override { run_now(job); }
  void run(const DraftJob& job) override { run_now(job); }

 private:
  static void finish() {
    const StandardFloatMode mode;
    cuda::check(cudaDeviceSynchronize(), "finish its work");
  }

  template <class Job>
  void run_now(const Job& job) {
    gpu_->run(job);
    finish();
  }

  std::shared_ptr<Backend> gpu_ = make_cuda_backend(0);
};

std::shared_ptr<Backend> make_harness_backend(Device /*device*/) {
  return std::make_shared<HarnessBackend>();
}

}  // namespace
}  // namespace samedraw

extern "C" {

// `order` is a harness::Order.
[[gnu::visibility("default")]] samedraw::BackendFactory harness_factory(int order) {
  harness::reset();
  harness::settings().order = static_cast<harness::Order>(order);
  harness::settings().hide_device_memory = false;
  return samedraw::make_harness_backend;
}

[[gnu::visibility("default")]] std::int64_t harness_launches() {
  return harness::counters().launches;
}
}
