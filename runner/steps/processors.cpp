// The slow path of steps with logits processors, whose edited rows are written out in full. A
// request's own processors get its rows on the host, and a batch processor gets all on the device.
#include <cmath>
#include <utility>

#include "runner/steps/stepper.h"

namespace samedraw {
namespace {

// Rounds up, so that the next array starts where a vector can be loaded.
constexpr std::size_t in_vectors(std::size_t bytes) { return (bytes + 15) / 16 * 16; }

TokenIds drafts_of(Backend& backend, const Batch& batch, const StepJob& job, int entry) {
  if (!batch.host_drafts.empty()) return batch.host_drafts[entry];
  TokenIds drafts(batch.manifest->entries[entry].rows - 1);
  if (!drafts.empty()) backend.download(drafts.data(), job.drafts.row(entry), 4 * drafts.size());
  return drafts;
}

// Calls visit(entry, its request, its first row in `StepJob::processed`) for each request that has
// processors of its own.
template <class F>
void for_each_with_processors(RequestTable& requests, const Batch& batch, bool all_rows, F visit) {
  std::size_t next = 0;
  for (int entry = 0; entry < std::ssize(batch.slots); ++entry) {
    RequestTable::Record* record = requests.record(batch.slots[entry]);
    const bool has_own = record != nullptr && record->request.has_processors();
    if (has_own) visit(entry, record->request, next);
    if (has_own || all_rows) next += batch.manifest->entries[entry].rows;
  }
}

// Copies the first `bytes` of each row to `next`. Returns the copy, and moves `next` past it.
template <class Matrix>
const void* copy_of(Backend& backend, const Matrix& matrix, std::size_t bytes, std::byte*& next) {
  std::vector<Copy> copies;
  for (std::int64_t row = 0; row < matrix.rows; ++row)
    copies.push_back({next + row * bytes, bytes, matrix.row(row), bytes, bytes, 1});
  backend.copy_all(copies);
  return std::exchange(next, next + in_vectors(matrix.rows * bytes));
}

// How many bytes a row has in each of the caller's three arrays. 0 if the array is absent.
struct InputRows {
  std::size_t logits, grammar, drafts;

  explicit InputRows(const StepJob& job)
      : logits(job.slots.vocab_size * size_of(job.logits.dtype)),
        grammar(job.grammar.data == nullptr ? 0 : 4 * words_for(job.slots.vocab_size)),
        drafts(job.drafts.data == nullptr ? 0 : 4 * job.drafts.columns) {}

  [[nodiscard]] std::size_t bytes(const StepJob& job) const {
    return in_vectors(job.logits.rows * logits) + in_vectors(job.grammar.rows * grammar) +
           in_vectors(job.drafts.rows * drafts);
  }
};

// A batch processor is the engine's own code, and may overwrite or free the step's arrays. So the
// job that follows it reads copies, which this puts at `next`.
void copy_inputs(Backend& backend, StepJob& job, std::byte* next) {
  const InputRows row(job);
  job.logits.data = copy_of(backend, job.logits, row.logits, next);
  job.logits.stride = job.slots.vocab_size;
  for (const auto& [matrix, bytes] :
       {std::pair(&job.grammar, row.grammar), std::pair(&job.drafts, row.drafts)}) {
    if (bytes == 0) continue;
    matrix->data = static_cast<const std::int32_t*>(copy_of(backend, *matrix, bytes, next));
    matrix->stride = matrix->columns = static_cast<std::int64_t>(bytes / 4);
  }
}

}  // namespace

Buffer run_processors(Backend& backend, RequestTable& requests, const Batch& batch,
                      const BatchProcessor& batch_processor, const Allocator& allocate,
                      StepJob& job) {
  const bool all_rows = batch_processor != nullptr;
  const std::size_t rows = all_rows ? job.logits.rows : batch.processed_rows;
  const std::size_t vocab_size = job.slots.vocab_size;
  const std::size_t cells = rows * vocab_size;
  const std::size_t inputs_at = in_vectors(4 * (cells + rows));
  const std::size_t bytes = inputs_at + (all_rows ? InputRows(job).bytes(job) : 0);
  Buffer buffer = all_rows && allocate ? backend.adopt(allocate(bytes)) : backend.allocate(bytes);
  std::int32_t* device_failed = as<std::int32_t>(buffer) + cells;
  job.processed = as<float>(buffer);
  job.processor_failed = device_failed;
  const auto fill_rows = [&](std::size_t first, std::size_t count, std::uint32_t word) {
    backend.fill(job.processed + first * vocab_size, word, count * vocab_size);
  };

  if (all_rows) {
    copy_inputs(backend, job, buffer.get() + inputs_at);
    backend.fill(job.processed, 0, cells + rows);
  }
  // Rows that a request cannot reach, such as those after a draft that ends it, are not written.
  // They stay NaN, which no edited row has.
  for_each_with_processors(requests, batch, all_rows, [&](int entry, auto&, std::size_t first) {
    fill_rows(first, batch.manifest->entries[entry].rows, ~0U);
  });
  StepJob edit = job;
  edit.mode = StepMode::edit;
  backend.run(edit);

  if (batch.processed_rows > 0) {
    std::vector<float> row(vocab_size);
    std::vector<std::int32_t> failed(rows);
    const auto process = [&](int entry, StoredRequest& request, std::size_t first) {
      TokenIds output = requests.output_token_ids(batch.slots[entry]);
      const TokenIds drafts = drafts_of(backend, batch, job, entry);
      std::size_t i = 0;
      for (; i <= drafts.size(); ++i) {
        float* device_row = job.processed + (first + i) * vocab_size;
        backend.download(row.data(), device_row, 4 * vocab_size);
        if (std::isnan(row[0])) break;
        if (i > 0) output.push_back(drafts[i - 1]);
        if (!request.process(output, row)) {
          failed[first + i] = 1;
          break;
        }
        backend.upload(device_row, row.data(), 4 * vocab_size);
      }
      if (all_rows) fill_rows(first + i, drafts.size() + 1 - i, 0);
    };
    for_each_with_processors(requests, batch, all_rows, process);
    backend.upload(device_failed, failed.data(), 4 * failed.size());
  }
  if (all_rows) batch_processor({backend.original(buffer), job.logits.rows, job.slots.vocab_size});
  return buffer;
}

}  // namespace samedraw
