// The slow path of requests with logits processors: their rows visit the host.
#include <cmath>

#include "runner/stepper.h"

namespace samedraw {
namespace {

TokenIds drafts_of(Backend& backend, const Batch& batch, const StepJob& job, int entry) {
  if (!batch.host_drafts.empty()) return batch.host_drafts[entry];
  TokenIds drafts(batch.manifest->entries[entry].rows - 1);
  if (!drafts.empty()) backend.download(drafts.data(), job.drafts.row(entry), 4 * drafts.size());
  return drafts;
}

}  // namespace

Buffer run_processors(Backend& backend, RequestTable& requests, const Batch& batch, StepJob& job) {
  const std::size_t vocab_size = job.slots.vocab_size;
  const std::size_t cells = batch.processed_rows * vocab_size;
  Buffer buffer = backend.allocate(4 * (cells + batch.processed_rows));
  std::int32_t* device_failed = as<std::int32_t>(buffer) + cells;
  job.processed = as<float>(buffer);
  job.processor_failed = device_failed;

  // An edited row has no NaN, so this marks the rows that a request cannot reach.
  backend.fill(job.processed, ~0U, cells);
  StepJob edit = job;
  edit.mode = StepMode::edit;
  backend.run(edit);

  std::vector<float> row(vocab_size);
  std::vector<std::int32_t> failed(batch.processed_rows);
  std::size_t first = 0;
  for (int entry = 0; entry < job.num_entries; ++entry) {
    RequestTable::Record* record = requests.record(batch.slots[entry]);
    if (record == nullptr || !record->request.has_processors()) continue;
    TokenIds output = requests.output_token_ids(batch.slots[entry]);
    const TokenIds drafts = drafts_of(backend, batch, job, entry);
    for (std::size_t i = 0; i <= drafts.size(); ++i) {
      float* device_row = job.processed + (first + i) * vocab_size;
      backend.download(row.data(), device_row, 4 * vocab_size);
      if (std::isnan(row[0])) break;
      if (i > 0) output.push_back(drafts[i - 1]);
      if (!record->request.process(output, row)) {
        failed[first + i] = 1;
        break;
      }
      backend.upload(device_row, row.data(), 4 * vocab_size);
    }
    first += 1 + drafts.size();
  }
  backend.upload(device_failed, failed.data(), 4 * failed.size());
  return buffer;
}

}  // namespace samedraw
