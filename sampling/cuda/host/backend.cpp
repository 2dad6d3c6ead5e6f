// The CUDA backend: finds each job its scratch memory and its stream.
#include "sampling/device/backend.h"

#include <algorithm>
#include <bit>

#include "sampling/cuda/host/queue.h"
#include "sampling/cuda/host/self_check.h"
#include "sampling/cuda/host/status.h"
#include "sampling/jobs/shard_job.h"

namespace samedraw {
namespace cuda {
namespace {

// Cuts copies down to a size for one block.
std::vector<Copy> in_pieces(std::span<const Copy> copies) {
  constexpr std::size_t kMostBytes = 16 << 10;
  std::vector<Copy> pieces;
  for (const Copy& copy : copies) {
    if (copy.bytes == 0) continue;
    const std::size_t most_rows = std::max<std::size_t>(kMostBytes / copy.bytes, 1);
    for (std::size_t row = 0; row < copy.rows; row += most_rows) {
      for (std::size_t at = 0; at < copy.bytes; at += kMostBytes) {
        pieces.push_back(
            {static_cast<std::byte*>(copy.to) + row * copy.to_pitch + at, copy.to_pitch,
             static_cast<const std::byte*>(copy.from) + row * copy.from_pitch + at, copy.from_pitch,
             std::min(copy.bytes - at, kMostBytes), std::min(copy.rows - row, most_rows)});
      }
    }
  }
  return pieces;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Gpu& gpu) : gpu_(gpu), queue_(Queue::create(gpu)) {}

  [[nodiscard]] Device device() const override { return {Device::Kind::cuda, gpu_.index}; }
  void set_stream(void* stream) override { queue_->set_stream(static_cast<cudaStream_t>(stream)); }

  [[nodiscard]] bool capturing() const override {
    const DeviceScope scope(gpu_.index);
    return queue_->capturing();
  }

  Buffer allocate(std::size_t bytes) override {
    const DeviceScope scope(gpu_.index);
    return queue_->allocate(bytes);
  }

  Buffer adopt(Buffer memory) override { return queue_->adopt(std::move(memory)); }
  [[nodiscard]] Buffer original(const Buffer& buffer) const override {
    return Queue::original(buffer);
  }

  void upload(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(gpu_.index);
    queue_->upload(to, from, bytes);
  }

  void download(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(gpu_.index);
    queue_->download(to, from, bytes);
  }

  Event record_event() noexcept override {
    try {
      const DeviceScope scope(gpu_.index);
      return queue_->capturing() ? nullptr : gpu_.events.record(queue_->stream());
    } catch (const std::exception&) {
      return {};  // The work is queued already. A download reports what is wrong with the device.
    }
  }

  void download_as_of(const Event& event, void* to, const void* from, std::size_t bytes) override {
    if (!event) return download(to, from, bytes);
    const DeviceScope scope(gpu_.index);
    gpu_.events.download(event, to, from, bytes);
  }

  std::vector<Event> events_so_far() override {
    const DeviceScope scope(gpu_.index);
    return queue_->events_so_far();
  }

  void wait_for(const Event& event) override {
    const DeviceScope scope(gpu_.index);
    queue_->wait_for(event);
  }

  void record_use(const Buffer& buffer, const Event& done) noexcept override {
    Queue::record_use(buffer, done);
  }

  void wait_for_uses(const Buffer& buffer) override {
    const DeviceScope scope(gpu_.index);
    queue_->wait_for_uses(buffer);
  }

  void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                 std::size_t bytes, std::size_t rows) override {
    if (rows != 1) return copy_all(std::array{Copy{to, to_pitch, from, from_pitch, bytes, rows}});
    if (bytes == 0) return;
    const DeviceScope scope(gpu_.index);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue_->stream()),
          "copy on the device");
  }

  void copy_all(std::span<const Copy> copies) override {
    const std::vector<Copy> pieces = in_pieces(copies);
    if (pieces.empty()) return;
    const DeviceScope scope(gpu_.index);
    const Buffer list = queue_->allocate(pieces.size() * sizeof(Copy));
    queue_->upload(list.get(), pieces.data(), pieces.size() * sizeof(Copy));
    launch_copies(reinterpret_cast<const Copy*>(list.get()), pieces.size(), queue_->stream());
  }

  void fill(void* to, std::uint32_t word, std::size_t words) override {
    const DeviceScope scope(gpu_.index);
    launch_fill(to, word, words, queue_->stream());
  }

  void reserve(const ScratchNeeds& needs) override {
    if (const ScratchNeeds all = needs_ | rounded(needs); all != needs_) replace_scratch(all);
  }

  void shrink(const ScratchNeeds& needs) noexcept override {
    const ScratchNeeds less = rounded(needs);
    // Saving under a quarter is not worth a move that may soon be undone.
    if (4 * bytes_for(less) > 3 * scratch_bytes_) return;
    try {
      replace_scratch(less);
    } catch (const std::exception&) {
      return;  // During a capture, or with no room for the smaller block. The larger one serves.
    }
  }

  void set_scratch_allocator(const Allocator& allocator) override { allocator_ = allocator; }
  [[nodiscard]] std::size_t scratch_bytes() const override { return scratch_bytes_; }

  void trim() noexcept override {
    needs_ = {};
    workspace_.reset();
    scratch_.reset();
    scratch_bytes_ = 0;
    queue_->release_unused();
  }

  void run(const StepJob& job) override { run_rows(job, job.slots.vocab_size, job.logits); }
  void run(const ScoreJob& job) override { run_rows(job, job.vocab_size, job.logits); }
  void run(const ShardJob& job) override {
    run_rows(job, job.step.slots.vocab_size, job.step.logits);
  }
  void run(const ScoreMergeJob& job) override { run_without_scratch(job); }
  void run(const GradientJob& job) override { run_without_scratch(job); }
  void run(const AppendJob& job) override { run_without_scratch(job); }
  void run(const TruncateJob& job) override { run_without_scratch(job); }
  void run(const DraftJob& job) override { run_without_scratch(job); }

 private:
  // To powers of two, so that a batch that grows row by row seldom moves the memory.
  [[nodiscard]] ScratchNeeds rounded(ScratchNeeds needs) const {
    const auto rows =
        static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(needs.rows)));
    needs.rows = std::min<std::int64_t>(rows, kLaunchRows);
    return needs;
  }

  [[nodiscard]] std::size_t bytes_for(const ScratchNeeds& needs) const {
    Workspace unused;
    return lay_out(needs, gpu_.limits, nullptr, unused);
  }

  // The one place where scratch memory is taken. If this throws, the old memory stays in use.
  void replace_scratch(const ScratchNeeds& needs) {
    const DeviceScope scope(gpu_.index);
    const std::size_t bytes = bytes_for(needs);
    Buffer scratch = allocator_ ? queue_->allocate_from(allocator_, bytes) : allocate(bytes);
    Workspace workspace;
    lay_out(needs, gpu_.limits, scratch.get(), workspace);
    if (!workspace_) workspace_ = allocate(sizeof workspace);
    upload(workspace_.get(), &workspace, sizeof workspace);
    scratch_ = std::move(scratch);
    scratch_bytes_ = bytes;
    needs_ = needs;
    queue_->stream();  // which frees the old memory now, not at the next call
  }

  template <class Job>
  void run_rows(const Job& job, int vocab_size, const Logits& logits) {
    reserve({vocab_size, logits.rows});
    const DeviceScope scope(gpu_.index);
    launch(job, reinterpret_cast<const Workspace*>(workspace_.get()), gpu_.limits,
           queue_->stream());
  }

  template <class Job>
  void run_without_scratch(const Job& job) {
    const DeviceScope scope(gpu_.index);
    launch(job, queue_->stream());
  }

  Gpu& gpu_;
  std::shared_ptr<Queue> queue_;
  Allocator allocator_;
  ScratchNeeds needs_;
  Buffer workspace_;  // never moves
  Buffer scratch_;
  std::size_t scratch_bytes_ = 0;
};

// On a stream of its own, so that it neither waits for the caller's work nor joins a capture.
void check_once(Gpu& gpu) {
  const std::lock_guard lock(gpu.check_mutex);
  if (gpu.checked) return;
  const DeviceScope scope(gpu.index);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  const std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> owner(stream,
                                                                          cudaStreamDestroy);
  CudaBackend backend(gpu);
  backend.set_stream(stream);
  check_against_cpu(backend, gpu.limits.multiprocessors);
  gpu.checked = true;
}

}  // namespace
}  // namespace cuda

std::shared_ptr<Backend> make_cuda_backend(int index) {
  cuda::Gpu& gpu = cuda::Gpu::open(index);
  cuda::check_once(gpu);
  return std::make_shared<cuda::CudaBackend>(gpu);
}

std::vector<int> cuda_archs() { return {SAMEDRAW_CUDA_ARCH_LIST}; }

}  // namespace samedraw
