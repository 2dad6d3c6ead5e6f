// The CPU backend: host memory, and a job's entries spread over threads.
#include "sampling/device/backend.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

#include "sampling/cpu/kernels.h"
#include "sampling/jobs/shard_job.h"
#include "sampling/row/row.h"
#include "sampling/support/block_layout.h"
#include "sampling/support/float_mode.h"

namespace samedraw {
namespace {

constexpr std::size_t kCacheLine = 64;
// A job with fewer logits than this is done before another thread would wake.
constexpr std::int64_t kLeastSharedLogits = 1 << 16;

// Lays a thread's scratch memory out from `base`, and returns its size.
std::size_t lay_out(const ScratchNeeds& needs, std::byte* base, Worker& worker) {
  BlockLayout block(base, kCacheLine);
  const std::size_t tiles = tiles_for(needs.vocab_size) + kTileGroup;
  Scratch& scratch = worker.scratch;
  block.place(worker.raw_tile_max, tiles);
  block.place(scratch.list, kCpuListSize);
  block.place(scratch.spare, kCpuListSize);
  block.place(worker.levels, kCpuListSize);
  place_scratch(needs, tiles, scratch,
                [&](auto*& array, std::size_t count) { block.place(array, count); });
  if (needs.long_lists) block.place(scratch.match_lengths, needs.vocab_size);
  return block.bytes();
}

// Scratch memory belongs to the calling thread. The workers of every job that it runs use it,
// whichever runner the job is for.
std::byte* scratch_memory(std::size_t bytes) {
  thread_local std::vector<std::byte> memory;
  if (memory.size() < bytes + kCacheLine) memory = std::vector<std::byte>(bytes + kCacheLine);
  void* start = memory.data();
  std::size_t room = memory.size();
  return static_cast<std::byte*>(std::align(kCacheLine, bytes, start, room));
}

void share_row(const void* pool, int n, void (*work)(void*, int), void* task) {
  static_cast<const ThreadPool*>(pool)->parallel_for(n, [=](int i) {
    const StandardFloatMode mode;
    work(task, i);
  });
}

const void* first_row(const StepJob& job, int index) {
  return job.logits.row(job.entries[index].place.row);
}
const void* first_row(const ScoreJob& job, int index) { return job.logits.row(index); }
const void* first_row(const ShardJob& job, int index) { return first_row(job.step, index); }
template <class Job>
const void* first_row(const Job& /*job*/, int /*index*/) {
  return nullptr;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(ThreadPool threads) : threads_(std::move(threads)) {}

  [[nodiscard]] Device device() const override { return {}; }

  Buffer allocate(std::size_t bytes) override {
    return {static_cast<std::byte*>(::operator new(bytes)),
            [](std::byte* block) { ::operator delete(block); }};
  }

  void upload(void* to, const void* from, std::size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, std::size_t bytes) override { copy(to, from, bytes); }

  void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                 std::size_t bytes, std::size_t rows) override {
    for (std::size_t row = 0; row < rows && bytes > 0; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * to_pitch,
                  static_cast<const std::byte*>(from) + row * from_pitch, bytes);
    }
  }

  void fill(void* to, std::uint32_t word, std::size_t words) override {
    for (std::size_t i = 0; i < words; ++i)
      std::memcpy(static_cast<std::byte*>(to) + 4 * i, &word, 4);
  }

  void reserve(const ScratchNeeds& needs) override {
    if (needs.vocab_size > needs_.vocab_size) {
      noise_ = NoiseTables(needs.vocab_size);
      needs_.vocab_size = needs.vocab_size;
    }
    needs_.edits |= needs.edits;
    needs_.long_lists |= needs.long_lists;
    needs_.bans |= needs.bans;
  }

  void reserve_most(int vocab_size) override {
    reserve(ScratchNeeds::most(vocab_size));
    scratch_memory(scratch_bytes());
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return bytes_per_thread() * num_threads();
  }

  void run(const StepJob& job) override {
    spread(job, job.num_entries, job.logits.rows, active_kernels().step);
  }
  void run(const ScoreJob& job) override {
    spread(job, static_cast<int>(job.logits.rows), job.logits.rows, active_kernels().score);
  }
  void run(const ScoreMergeJob& job) override {
    reserve({1});
    spread(job, job.num_entries, 0, active_kernels().score_merge);
  }
  void run(const GradientJob& job) override {
    reserve({job.columns});
    spread(job, static_cast<int>(job.logits.rows), job.logits.rows, active_kernels().gradient);
  }
  void run(const ShardJob& job) override {
    spread(job, job.step.num_entries, job.step.logits.rows / job.ranks, active_kernels().shard);
  }
  void run(const AppendJob& job) override {
    spread(job, job.num_entries, 0, active_kernels().append);
  }
  void run(const TruncateJob& job) override { spread(job, 1, 0, active_kernels().truncate); }
  void run(const DraftJob& job) override {
    spread(job, job.num_entries, 0, active_kernels().draft);
  }

 private:
  [[nodiscard]] int num_threads() const { return threads_.size ? std::max(threads_.size(), 1) : 1; }

  [[nodiscard]] std::size_t bytes_per_thread() const {
    Worker worker{};
    return lay_out(needs_, nullptr, worker);
  }

  // Threads claim entries one by one, which balances cheap rows against costly ones.
  template <class Job>
  void spread(const Job& job, int entries, std::int64_t rows,
              void (*kernel)(const Worker&, const Job&, int)) {
    const int threads = rows * needs_.vocab_size < kLeastSharedLogits ? 1 : num_threads();
    const int workers = std::max(std::min(threads, entries), 1);
    const std::size_t bytes = bytes_per_thread();
    std::byte* memory = scratch_memory(bytes * workers);
    std::atomic<int> unclaimed = 0;
    const auto claim = [&] { return unclaimed.fetch_add(1, std::memory_order_relaxed); };
    const auto work = [&](int thread) {
      const StandardFloatMode mode;
      Worker worker{};
      lay_out(needs_, memory + bytes * thread, worker);
      worker.idle_threads = entries == 1 ? threads : 1;
      worker.noise = noise_.view();
      worker.share = share_row;
      worker.pool = &threads_;
      for (int index = claim(); index < entries;) {
        // Claiming ahead lets a thread prefetch. Near the end it would leave other threads idle.
        const bool ahead = index + 2 * (workers - 1) < entries;
        const int next = ahead ? claim() : entries;
        worker.next_row = next < entries ? first_row(job, next) : nullptr;
        kernel(worker, job, index);
        index = ahead ? next : claim();
      }
    };
    if (workers == 1) return work(0);
    threads_.parallel_for(workers, std::cref(work));
  }

  ThreadPool threads_;
  ScratchNeeds needs_;
  NoiseTables noise_;
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(ThreadPool threads) {
  active_kernels();  // refuses a bad SAMEDRAW_ISA now, not at the first step
  return std::make_shared<CpuBackend>(std::move(threads));
}

}  // namespace samedraw
