// A backend holds a device's memory and orders the work on it. A program needs one only to make a
// `dp::Group` on a GPU: runners make their own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "samedraw/device.h"

namespace samedraw {

// Defined inside the library, which alone runs jobs.
struct AppendJob;
struct DraftJob;
struct GradientJob;
struct ScoreJob;
struct ScoreMergeJob;
struct ScratchNeeds;
struct ShardJob;
struct StepJob;
struct TruncateJob;

// `rows` rows of `bytes` each, which start `*_pitch` bytes apart.
struct Copy {
  void* to;
  std::size_t to_pitch;
  const void* from;
  std::size_t from_pitch;
  std::size_t bytes;
  std::size_t rows;
};

// Calls take effect in the order that they are made. Only downloads wait for the device. Making a
// backend is cheap. One thread uses it at a time, but any may download or drop a buffer.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device device() const = 0;
  // Whether the host can read the backend's memory directly.
  [[nodiscard]] virtual bool on_host() const { return device().kind == Device::Kind::cpu; }
  // The cudaStream_t for later calls. They are ordered after the calls on the previous stream.
  virtual void set_stream(void* /*stream*/) {}
  // Whether calls are being captured in a graph. Then only `run` is allowed.
  [[nodiscard]] virtual bool capturing() const { return false; }

  virtual Buffer allocate(std::size_t bytes) = 0;
  // Wraps memory that was just taken from an `Allocator`, so that `record_use` works on it too.
  virtual Buffer adopt(Buffer memory) { return memory; }
  // Undoes `adopt`. A buffer that was not adopted is returned as it is.
  [[nodiscard]] virtual Buffer original(const Buffer& buffer) const { return buffer; }
  // `from` may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, std::size_t bytes) = 0;
  virtual void download(void* to, const void* from, std::size_t bytes) = 0;
  // An event after all the work queued so far, or null if none can be recorded.
  virtual Event record_event() noexcept { return {}; }
  // Downloads memory that was final at `event`, without waiting for later work.
  virtual void download_as_of(const Event& /*event*/, void* to, const void* from,
                              std::size_t bytes) {
    download(to, from, bytes);
  }
  // Events that together come after all work so far. That includes what the caller has queued on
  // the backend's stream, such as a graph's replays. Any thread may call this.
  virtual std::vector<Event> events_so_far() { return {}; }
  // Orders later calls after `event`, which may be that of any backend on the device.
  virtual void wait_for(const Event& /*event*/) {}
  // Records that the work up to `done` uses `buffer`, which may be any backend's on the device. If
  // the buffer is dropped, its memory is not reused before then.
  virtual void record_use(const Buffer& /*buffer*/, const Event& /*done*/) noexcept {}
  // Orders later calls after the recorded uses of `buffer`, so that they may overwrite it.
  virtual void wait_for_uses(const Buffer& /*buffer*/) {}

  // Copies `rows` rows of `bytes` each, which start `*_pitch` bytes apart.
  virtual void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                         std::size_t bytes, std::size_t rows) = 0;
  void copy(void* to, const void* from, std::size_t bytes) {
    copy_rows(to, bytes, from, bytes, bytes, 1);
  }
  // Makes many copies that do not overlap. A GPU can do them in one launch.
  virtual void copy_all(std::span<const Copy> copies) {
    for (const Copy& c : copies) copy_rows(c.to, c.to_pitch, c.from, c.from_pitch, c.bytes, c.rows);
  }
  virtual void fill(void* to, std::uint32_t word, std::size_t words) = 0;

  // Grows the scratch memory if it must. Captured launches stay valid.
  virtual void reserve(const ScratchNeeds& needs) = 0;
  // Takes now all the scratch memory that any job could need. `reserve` may leave the allocation to
  // the first job.
  virtual void reserve_most(int vocab_size);
  // Frees scratch memory beyond `needs`, if that saves much and can be done now.
  virtual void shrink(const ScratchNeeds& /*needs*/) noexcept {}
  // Where a GPU's scratch memory comes from. By default it is `allocate`.
  virtual void set_scratch_allocator(const Allocator& /*allocator*/) {}
  [[nodiscard]] virtual std::size_t scratch_bytes() const = 0;
  // Frees the scratch memory, and anything else that is kept only for further jobs.
  virtual void trim() noexcept {}

  virtual void run(const StepJob& job) = 0;
  virtual void run(const ScoreJob& job) = 0;
  virtual void run(const ScoreMergeJob& job) = 0;
  virtual void run(const GradientJob& job) = 0;
  virtual void run(const ShardJob& job) = 0;
  virtual void run(const AppendJob& job) = 0;
  virtual void run(const TruncateJob& job) = 0;
  virtual void run(const DraftJob& job) = 0;
};

// An empty pool runs everything on the calling thread. Throws if the device is not there.
std::shared_ptr<Backend> make_backend(Device device, ThreadPool threads = {});

std::shared_ptr<Backend> make_cpu_backend(ThreadPool threads = {});
std::shared_ptr<Backend> make_cuda_backend(int index);
// The architectures that the CUDA kernels were built for, such as 80 and 90. Empty without CUDA.
std::vector<int> cuda_archs();

}  // namespace samedraw
