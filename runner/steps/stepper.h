// Takes a step in two halves. `prepare` checks it, lays out its output and uploads an `Entry` for
// each request. `run` launches it, and is all that a CUDA graph has to capture.
#pragma once

#include <map>

#include "runner/outputs/manifest.h"
#include "runner/requests/request_table.h"
#include "runner/steps/batch.h"

namespace samedraw {

class Stepper {
 public:
  Stepper(const RunnerConfig& config, std::shared_ptr<Backend> backend, RequestTable& requests,
          ScratchBudget& scratch);

  std::shared_ptr<const Batch> prepare(const std::vector<ReqId>& req_ids,
                                       const PrepareOptions& options, bool flat_top_n);
  // A step that has a row for each request, and no room for logprobs. See `Proposer`.
  std::shared_ptr<const Batch> prepare_proposal(const std::vector<ReqId>& req_ids, int max_drafts);
  // A step of only the `picked` entries of `whole`, whose output has the same arrays and widths.
  // With `in_place` the other entries stay, as idle rows, so that it reads the same logits as
  // `whole`.
  std::shared_ptr<const Batch> part_of(const Batch& whole, const std::vector<bool>& picked,
                                       bool in_place);

  // `trace` gets the row after each stage. If there is a `launch`, it gets the job in place of the
  // backend, and no logits processor is called.
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const RunOptions& options, float* trace = nullptr,
             const std::function<void(const StepJob&)>& launch = {});
  void check_run(const Batch& batch, const Logits& logits, const RunOptions& options) const;
  // Uploads the batch's entries, unless the last upload was theirs and suits `options`.
  const Entry* entries_on_device(const std::shared_ptr<const Batch>& batch,
                                 const RunOptions& options);

  // Makes the next `run` upload its batch again, and reserve room again in its requests' histories.
  void forget_upload() { uploaded_.reset(); }
  [[nodiscard]] std::size_t memory_bytes() const;

 private:
  // A batch with its slots, and no manifest yet.
  std::shared_ptr<Batch> new_batch(const std::vector<ReqId>& req_ids);
  std::byte* device_buffer_for(const Manifest& manifest);
  // Also makes room in the requests' histories for the step's tokens.
  void upload(const std::shared_ptr<const Batch>& batch, bool for_batch_processor = false);
  [[nodiscard]] StepJob job_for(const Batch& batch, const Logits& logits, const RunOptions& options,
                                const Output& out, bool capturing) const;
  [[nodiscard]] std::shared_ptr<const Manifest> current_manifest(const Batch& batch) const;
  [[nodiscard]] Buffer output_memory(std::size_t bytes, const Output* given) const;

  const RunnerConfig& config_;
  std::shared_ptr<Backend> backend_;
  RequestTable& requests_;
  ScratchBudget& scratch_;
  // Where batches are uploaded to, by size. None is moved or freed, so a captured launch reads
  // every later batch of its shape from the same address.
  std::map<std::size_t, Buffer> device_buffers_;
  std::vector<std::byte> host_buffer_;
  // The batch that was uploaded last, until a run of it uses up the room in its histories.
  std::shared_ptr<const Batch> uploaded_;
  bool uploaded_for_batch_processor_ = false;
};

// Runs a step's logits processors. The backend first writes out the edited rows of the requests
// that have processors, or all rows if there is a `batch_processor`. The requests' own processors
// then change their rows on the host, and the `batch_processor` changes all rows on the device.
// Points `job` at the results, which last as long as the returned buffer. `allocate` may be empty.
Buffer run_processors(Backend& backend, RequestTable& requests, const Batch& batch,
                      const BatchProcessor& batch_processor, const Allocator& allocate,
                      StepJob& job);

}  // namespace samedraw
