#include "runner/steps/proposer.h"

#include "runner/checks.h"
#include "samedraw/limits.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// `manifest`, changed so that no request asks for logprobs, which a proposal does not write.
std::shared_ptr<const Manifest> tokens_only(const std::shared_ptr<const Manifest>& manifest) {
  std::shared_ptr<Manifest> changed;
  for (std::size_t i = 0; i < manifest->entries.size(); ++i) {
    const RequestInfo* request = manifest->entries[i].request.get();
    if (request == nullptr || (!request->report.logprobs && !request->prompt_scores)) continue;
    if (!changed) changed = std::make_shared<Manifest>(*manifest);
    auto plain = std::make_shared<RequestInfo>(*request);
    plain->report = {};
    plain->prompt_scores = nullptr;
    changed->entries[i].request = std::move(plain);
  }
  return changed ? changed : manifest;
}

void check_drafts(const Batch& batch, const IntMatrix& drafts) {
  if (drafts.data == nullptr && drafts.rows == 0 && drafts.columns == 0) return;
  if (drafts.rows != std::ssize(batch.slots))
    refuse("draft_token_ids has ", drafts.rows, " rows, but req_ids has ", batch.slots.size());
  if (drafts.columns > batch.earlier_drafts) {
    refuse("draft_token_ids has ", drafts.columns, " columns, but the proposal was prepared for ",
           batch.earlier_drafts.value_or(0));
  }
  check_has_data("draft_token_ids", drafts);
}

}  // namespace

Proposer::Proposer(const RunnerConfig& config, std::shared_ptr<Backend> backend,
                   RequestTable& requests, ScratchBudget& scratch)
    : config_(config),
      backend_(std::move(backend)),
      requests_(requests),
      stepper_(config, backend_, requests, scratch) {}

std::shared_ptr<const Batch> Proposer::prepare(const std::vector<ReqId>& req_ids,
                                               std::int64_t max_drafts) {
  check_range<LimitError>("a request's number of drafts", max_drafts, 0, kMaxDrafts);
  std::shared_ptr<const Batch> batch =
      stepper_.prepare_proposal(req_ids, static_cast<int>(max_drafts));
  if (!saved_states_) saved_states_ = backend_->allocate(sizeof(SlotState) * config_.max_num_reqs);
  return batch;
}

Output Proposer::run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                     const ProposeOptions& options) {
  if (!batch || !batch->earlier_drafts) refuse("propose needs a batch from prepare_proposal");
  const IntMatrix& drafts = options.draft_token_ids;
  const RunOptions run{.grammar_bitmask = options.grammar_bitmask,
                       .commit = false,
                       .batch_processor = options.batch_processor};
  stepper_.check_run(*batch, logits, run);
  check_drafts(*batch, drafts);

  DraftJob job{.slots = requests_.slots(),
               .entries = stepper_.entries_on_device(batch, run),
               .num_entries = static_cast<int>(batch->slots.size()),
               .token_ids = drafts,
               .saved = as<SlotState>(saved_states_),
               .undo = false};
  // The first call puts the drafts in the histories, and the second takes them out.
  const auto run_job = [&] {
    if (drafts.rows > 0 && drafts.columns > 0) backend_->run(job);
    job.undo = true;
  };
  run_job();
  Output out;
  try {
    out = stepper_.run(batch, logits, run);
  } catch (...) {
    run_job();
    throw;
  }
  run_job();
  out.manifest = tokens_only(out.manifest);
  return out;
}

std::size_t Proposer::memory_bytes() const {
  return stepper_.memory_bytes() + (saved_states_ ? sizeof(SlotState) * config_.max_num_reqs : 0);
}

}  // namespace samedraw
