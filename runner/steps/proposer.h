// Draws a drafter's tokens with its requests' own noise. A proposal is a step that commits and
// reports nothing, taken while the earlier drafts are in the histories.
#pragma once

#include "runner/steps/stepper.h"

namespace samedraw {

class Proposer {
 public:
  Proposer(const RunnerConfig& config, std::shared_ptr<Backend> backend, RequestTable& requests,
           ScratchBudget& scratch);

  std::shared_ptr<const Batch> prepare(const std::vector<ReqId>& req_ids, std::int64_t max_drafts);
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const ProposeOptions& options);

  // As in `Stepper`.
  void forget_upload() { stepper_.forget_upload(); }
  [[nodiscard]] std::size_t memory_bytes() const;

 private:
  const RunnerConfig& config_;
  std::shared_ptr<Backend> backend_;
  RequestTable& requests_;
  // Apart from the runner's own, so that a proposal does not overwrite a prepared step's upload.
  Stepper stepper_;
  Buffer saved_states_;  // by slot: each request's state before the drafts went in
};

}  // namespace samedraw
