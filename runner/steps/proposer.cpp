#include "runner/steps/proposer.h"

#include "runner/outputs/manifest.h"
#include "samedraw/limits.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// The same entries, of requests that ask for no results but their tokens.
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
  check_range<LimitError>("a step's number of rows", std::ssize(req_ids), 0, kMaxRows);
  auto batch = std::make_shared<Batch>();
  auto manifest = std::make_shared<Manifest>();
  batch->owner = &stepper_;
  batch->slots = requests_.slots_of(req_ids);
  batch->earlier_drafts = static_cast<int>(max_drafts);
  batch->serials.reserve(req_ids.size());
  manifest->vocab_size = config_.vocab_size;
  manifest->entries.reserve(req_ids.size());
  for (const int slot : batch->slots) {
    const RequestTable::Record* record = requests_.record(slot);
    manifest->add(nullptr, 1);  // which leaves no room for logprobs
    batch->serials.push_back(record == nullptr ? 0 : record->serial);
    if (record == nullptr) continue;
    manifest->entries.back().request = record->request.info();
    if (record->request.has_processors()) ++batch->processed_rows;
  }
  batch->manifest = std::move(manifest);
  if (!saved_states_) saved_states_ = backend_->allocate(sizeof(SlotState) * config_.max_num_reqs);
  stepper_.staged_entries(batch, {});
  return batch;
}

void Proposer::check_drafts(const Batch& batch, const IntMatrix& drafts) const {
  if (drafts.data == nullptr && drafts.rows == 0 && drafts.columns == 0) return;
  if (drafts.rows != std::ssize(batch.slots))
    refuse("draft_token_ids has ", drafts.rows, " rows, but req_ids has ", batch.slots.size());
  if (drafts.columns > batch.earlier_drafts) {
    refuse("draft_token_ids has ", drafts.columns, " columns, but the proposal was prepared for ",
           batch.earlier_drafts.value_or(0));
  }
  if (drafts.data == nullptr && drafts.rows > 0 && drafts.columns > 0)
    refuse("draft_token_ids has ", drafts.rows, " rows but no data");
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
               .entries = stepper_.staged_entries(batch, run),
               .num_entries = static_cast<int>(batch->slots.size()),
               .token_ids = drafts,
               .saved = as<SlotState>(saved_states_),
               .undo = false};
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
