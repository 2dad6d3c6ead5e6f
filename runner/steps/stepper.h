// Checks, stages and launches steps.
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
  // `launch` takes the place of the backend and of the logits processors.
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const RunOptions& options, float* trace = nullptr,
             const std::function<void(const StepJob&)>& launch = {});
  void check_run(const Batch& batch, const Logits& logits, const RunOptions& options) const;
  // The batch's entries on the device, which it uploads unless they are there for such a run.
  const Entry* staged_entries(const std::shared_ptr<const Batch>& batch, const RunOptions& options);

  // Makes the next `run` upload its batch again, and reserve room again in its requests' histories.
  void unstage() { staged_.reset(); }
  [[nodiscard]] std::size_t memory_bytes() const;

 private:
  std::byte* staging_for(const Manifest& manifest);
  void stage(const std::shared_ptr<const Batch>& batch, bool all_processed = false);
  [[nodiscard]] std::shared_ptr<const Manifest> current_manifest(const Batch& batch) const;
  [[nodiscard]] Buffer output_memory(std::size_t bytes, const Output* given) const;

  const RunnerConfig& config_;
  std::shared_ptr<Backend> backend_;
  RequestTable& requests_;
  ScratchBudget& scratch_;
  // Device buffers for the uploads of `stage`, by size. None is moved or freed, so a captured
  // launch reads every later batch of its shape from the same address.
  std::map<std::size_t, Buffer> staging_;
  std::vector<std::byte> host_staging_;
  // The batch that was staged last, as long as its requests have room for one more run of it.
  std::shared_ptr<const Batch> staged_;
  // Whether it was staged for a batch processor.
  bool all_processed_ = false;
};

// Has the backend write out the edited rows of the requests with logits processors, or all rows if
// there is a batch processor. Runs the first kind on the host and then the second, and points `job`
// at the results, which last as long as the returned buffer. `allocate` may be empty.
Buffer run_processors(Backend& backend, RequestTable& requests, const Batch& batch,
                      const BatchProcessor& batch_processor, const Allocator& allocate,
                      StepJob& job);

}  // namespace samedraw
