#include "runner/steps/stepper.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runner/checks.h"
#include "runner/outputs/manifest.h"
#include "samedraw/limits.h"
#include "sampling/row/row.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// The table's columns for a batch whose widest top n is `widest`, if they are fixed before its
// entries are laid out. Otherwise 0, and a wide top n is stored flat.
int fixed_columns(const PrepareOptions& options, bool flat_top_n, int widest) {
  if (const auto width = options.logprobs_width) {
    check_range<LimitError>("logprobs_width", *width, 0, kMaxVocabSize);
    if (widest > *width)
      refuse("logprobs_width is ", *width, ", but a request asks for ", widest, " logprobs");
    return 1 + *width;
  }
  return widest == 0 || (flat_top_n && options.out == nullptr) ? 0 : 1 + widest;
}

// Gives `manifest` the layout that a captured launch writes, which has no flat top n.
void fit_into(Manifest& manifest, const Manifest& room) {
  const TableShape& need = manifest.shape;
  TableShape have = room.shape;
  have.columns = room.padded_columns();
  have.top = 0;
  if (manifest.entries.size() != room.entries.size() || need.rows != have.rows) {
    refuse("out is for ", room.entries.size(), " entries and ", have.rows,
           " rows, but this batch has ", manifest.entries.size(), " and ", need.rows,
           "; pad it with idle rows");
  }
  const auto check = [](const char* what, std::int64_t needed, std::int64_t held) {
    if (needed > held)
      refuse("out has room for ", held, " ", what, ", but this batch needs ", needed);
  };
  check("tokens per request", manifest.max_tokens, room.max_tokens);
  check("columns of logprobs", need.columns, have.columns);
  check("entropies", need.entropy ? need.rows : 0, have.entropy ? have.rows : 0);
  check("named logprobs", need.named, have.named);
  check("whole-vocabulary logprobs", need.vocab, have.vocab);
  check("kept ids", need.kept, have.kept);
  manifest.max_tokens = room.max_tokens;
  manifest.shape = have;
}

// The bytes that a step uploads: its entries and, if it has drafts, an entry index and a draft for
// each row.
std::size_t staging_bytes(const Manifest& manifest) {
  const std::size_t entries = manifest.entries.size();
  const auto rows = static_cast<std::size_t>(manifest.shape.rows);
  return entries * sizeof(Entry) + (rows > entries ? 8 * rows : 0);
}

void check_out(const Output* out, const Backend& backend) {
  if (out != nullptr && out->backend && out->backend->device() != backend.device()) {
    refuse("out is on ", out->backend->device().name(), ", but the runner is on ",
           backend.device().name());
  }
}

// The plan of a row that reports no logprobs.
Plan plan_for_token(Slot slot) {
  slot.report = {};
  return plan_for(slot);
}

}  // namespace

Stepper::Stepper(const RunnerConfig& config, std::shared_ptr<Backend> backend,
                 RequestTable& requests, ScratchBudget& scratch)
    : config_(config), backend_(std::move(backend)), requests_(requests), scratch_(scratch) {}

std::shared_ptr<const Batch> Stepper::prepare(const std::vector<ReqId>& req_ids,
                                              const PrepareOptions& options, bool flat_top_n) {
  const std::vector<int> draft_counts = checked_draft_counts(req_ids, options, config_.vocab_size);
  check_out(options.out, *backend_);
  auto batch = std::make_shared<Batch>();
  auto manifest = std::make_shared<Manifest>();
  batch->owner = this;
  batch->slots = requests_.slots_of(req_ids);
  batch->serials.resize(req_ids.size());
  batch->host_drafts = options.draft_token_ids;
  manifest->vocab_size = config_.vocab_size;
  int widest = 0;
  for (const int slot : batch->slots) {
    if (slot >= 0) widest = std::max(widest, requests_.record(slot)->request.slot().report.top_n);
  }
  manifest->shape.columns = fixed_columns(options, flat_top_n, widest);
  manifest->entries.reserve(req_ids.size());
  for (std::size_t i = 0; i < req_ids.size(); ++i) {
    const RequestTable::Record* record = requests_.record(batch->slots[i]);
    const int drafts = draft_counts.empty() ? 0 : draft_counts[i];
    manifest->add(record == nullptr ? nullptr : record->request.info(), 1 + drafts);
    check_range<LimitError>("a step's number of rows", manifest->shape.rows, 0, kMaxRows);
    if (record == nullptr) continue;
    batch->serials[i] = record->serial;
    if (record->request.has_processors()) batch->processed_rows += 1 + drafts;
    if (!options.num_drafts.empty())
      batch->max_device_drafts = std::max(batch->max_device_drafts, drafts);
  }
  if (options.out != nullptr) {
    if (!options.out->manifest) refuse("prepare's out must come from an earlier run");
    if (batch->processed_rows > 0)
      refuse("a step with logits processors cannot be replayed into out");
    fit_into(*manifest, *options.out->manifest);
    if (const auto most = options.out->captured_drafts; most && batch->max_device_drafts > *most) {
      refuse("the captured run reads ", *most,
             " drafts a request from a tensor, but num_drafts has ", batch->max_device_drafts);
    }
  }
  // An output of `step` with a flat top n needs more room. No graph has captured its memory.
  const bool widened = options.out != nullptr && options.out->manifest->shape.top > 0;
  const Buffer wider = widened ? output_memory(manifest->bytes(), nullptr) : nullptr;
  batch->manifest = std::move(manifest);
  stage(batch);
  if (options.out != nullptr) {
    if (widened) options.out->buffer = wider;
    backend_->wait_for_uses(options.out->buffer);
    options.out->manifest = batch->manifest;
    options.out->ready = nullptr;
  }
  return batch;
}

std::byte* Stepper::staging_for(const Manifest& manifest) {
  const std::size_t most = staging_bytes(manifest);
  std::size_t room = config_.max_num_reqs * sizeof(Entry);
  while (room < most) room *= 2;
  Buffer& buffer = staging_[room];
  if (!buffer) buffer = backend_->allocate(room);
  return buffer.get();
}

std::size_t Stepper::memory_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [room, buffer] : staging_) bytes += buffer ? room : 0;
  return bytes;
}

void Stepper::stage(const std::shared_ptr<const Batch>& batch, bool all_processed) {
  const bool has_room = std::exchange(staged_, nullptr) == batch || batch->has_room;
  const std::vector<Manifest::Entry>& entries = batch->manifest->entries;
  if (!has_room) scratch_.start_step(batch->manifest->shape.rows, requests_);
  const auto rows = static_cast<std::size_t>(batch->manifest->shape.rows);
  const std::size_t row_map_at = entries.size() * sizeof(Entry);
  const bool has_row_map = rows > entries.size();
  std::size_t drafts_at = row_map_at + (has_row_map ? 4 * rows : 0);
  std::size_t bytes = drafts_at;
  for (const TokenIds& drafts : batch->host_drafts) bytes += 4 * drafts.size();
  std::byte* staging = staging_for(*batch->manifest);

  SAMEDRAW_CHECK(bytes <= staging_bytes(*batch->manifest), "a batch fits its staging memory");
  host_staging_.resize(bytes);
  int processed_rows = 0;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    Entry entry{batch->slots[i], entries[i].rows - 1, nullptr, -1, entries[i].place, {}};
    if (entry.slot >= 0) {
      const RequestTable::Record& record = *requests_.record(entry.slot);
      if (const auto drafts = batch->earlier_drafts) {
        requests_.make_room(entry.slot, *drafts + 1);
        entry.plan = plan_for_token(record.request.slot());
      } else {
        if (!has_room) requests_.reserve(entry.slot, entries[i].rows);
        entry.plan = record.plan;
      }
      if (all_processed) {
        entry.processed_row = static_cast<int>(entry.place.row);
      } else if (record.request.has_processors()) {
        entry.processed_row = std::exchange(processed_rows, processed_rows + entries[i].rows);
      }
    }
    if (!batch->host_drafts.empty() && entry.num_drafts > 0) {
      const TokenIds& drafts = batch->host_drafts[i];
      entry.drafts = reinterpret_cast<const std::int32_t*>(staging + drafts_at);
      std::memcpy(&host_staging_[drafts_at], drafts.data(), 4 * drafts.size());
      drafts_at += 4 * drafts.size();
    }
    std::memcpy(&host_staging_[i * sizeof entry], &entry, sizeof entry);
    if (has_row_map) {
      std::fill_n(reinterpret_cast<std::int32_t*>(&host_staging_[row_map_at]) + entry.place.row,
                  entries[i].rows, static_cast<std::int32_t>(i));
    }
  }
  if (bytes > 0) backend_->upload(staging, host_staging_.data(), bytes);
  staged_ = batch;
  all_processed_ = all_processed;
}

const Entry* Stepper::staged_entries(const std::shared_ptr<const Batch>& batch,
                                     const RunOptions& options) {
  const bool all_processed = options.batch_processor != nullptr;
  const bool is_there = staged_ == batch && all_processed_ == all_processed;
  if (!is_there && !backend_->capturing()) stage(batch, all_processed);
  return reinterpret_cast<const Entry*>(staging_for(*batch->manifest));
}

void Stepper::check_run(const Batch& batch, const Logits& logits, const RunOptions& options) const {
  if (batch.owner != this) refuse("this batch was prepared by another runner");
  const Manifest& manifest = *batch.manifest;
  for (std::size_t i = 0; i < batch.slots.size(); ++i) {
    const RequestTable::Record* record =
        batch.slots[i] < config_.max_num_reqs ? requests_.record(batch.slots[i]) : nullptr;
    if (batch.slots[i] >= 0 && (record == nullptr || record->serial != batch.serials[i])) {
      refuse("request '", manifest.entries[i].request->id,
             "' was removed after this batch was prepared");
    }
  }
  const std::int64_t rows = manifest.shape.rows;
  if (logits.rows != rows) {
    refuse("logits has ", logits.rows, " rows, but the step needs ", rows,
           ": one for each entry of req_ids and each draft");
  }
  check_logits(logits, config_.vocab_size);
  check_bitmask(options.grammar_bitmask, rows, config_.vocab_size);
  const IntMatrix& drafts = options.draft_token_ids;
  if (batch.max_device_drafts > 0 &&
      (drafts.data == nullptr || drafts.rows != std::ssize(batch.slots) ||
       drafts.columns < batch.max_device_drafts)) {
    refuse("draft_token_ids has shape [", drafts.rows, ", ", drafts.columns,
           "], but num_drafts needs ", batch.slots.size(), " rows of at least ",
           batch.max_device_drafts, " ids");
  }
  check_out(options.out, *backend_);
  if ((batch.processed_rows > 0 || options.batch_processor) && backend_->capturing())
    refuse("a step with logits processors cannot be captured in a graph");
  if (manifest.shape.top > 0 && backend_->capturing())
    refuse("a step with flat_top_n cannot be captured in a graph");
}

// A request's prompt scores or error message may be newer than the batch.
std::shared_ptr<const Manifest> Stepper::current_manifest(const Batch& batch) const {
  std::shared_ptr<Manifest> updated;
  for (std::size_t i = 0; i < batch.slots.size(); ++i) {
    const RequestTable::Record* record = requests_.record(batch.slots[i]);
    if (record == nullptr || record->request.info() == batch.manifest->entries[i].request) continue;
    if (!updated) updated = std::make_shared<Manifest>(*batch.manifest);
    updated->entries[i].request = record->request.info();
  }
  return updated ? updated : batch.manifest;
}

Buffer Stepper::output_memory(std::size_t bytes, const Output* given) const {
  if (given != nullptr && given->manifest && given->manifest->bytes() == bytes) {
    if (!backend_->capturing()) backend_->wait_for_uses(given->buffer);
    return given->buffer;
  }
  return config_.allocate_output ? backend_->adopt(config_.allocate_output(bytes))
                                 : backend_->allocate(bytes);
}

Output Stepper::run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                    const RunOptions& options, float* trace,
                    const std::function<void(const StepJob&)>& launch) {
  if (!batch) refuse("run needs a batch from prepare");
  check_run(*batch, logits, options);
  const bool capturing = backend_->capturing();
  const Entry* entries = staged_entries(batch, options);
  const ScratchNeeds needs{config_.vocab_size, logits.rows,
                           options.grammar_bitmask.data != nullptr || options.batch_processor};
  // A capture cannot allocate, so callers warm up with a grammar and `commit` off. That run's
  // memory is kept for good.
  const bool may_be_captured =
      needs.edits && !options.commit && trace == nullptr && !options.batch_processor;
  if (capturing || may_be_captured) {
    scratch_.pin(needs);
  } else {
    scratch_.reserve(needs);
  }

  Output out{backend_, output_memory(batch->manifest->bytes(), options.out), batch->manifest};
  StepJob job{};
  job.slots = requests_.slots();
  job.entries = entries;
  job.num_entries = static_cast<int>(batch->slots.size());
  job.mode = options.commit ? StepMode::commit : StepMode::peek;
  if (config_.watermark) {
    job.marked = job.wide_marked = capturing;  // a graph serves whichever requests come later
    for (const int slot : batch->slots) {
      const RequestTable::Record* record = requests_.record(slot);
      if (record == nullptr) continue;
      job.marked = job.marked || record->request.slot().watermark.width > 0;
      job.wide_marked = job.wide_marked || record->plan.wide_marked_draw;
    }
  }
  job.logits = logits;
  job.grammar = options.grammar_bitmask;
  job.drafts = options.draft_token_ids;
  job.outcomes = out.outcomes();
  job.table = out.stored_table();
  job.trace = trace;
  Buffer processed;
  if (launch) {
    launch(job);
  } else if (batch->processed_rows > 0 || (options.batch_processor && job.num_entries > 0)) {
    processed = run_processors(*backend_, requests_, *batch, options.batch_processor,
                               config_.allocate_output, job);
  }
  out.manifest = current_manifest(*batch);
  for (const int slot : batch->slots) {
    if (slot >= 0) requests_.record(slot)->request.share_prompt_scores();
  }
  if (!launch && job.num_entries > 0) backend_->run(job);
  out.record_ready();
  if (processed) backend_->record_use(processed, out.ready);
  if (capturing) {
    out.captured_drafts = job.drafts.rows == job.num_entries ? job.drafts.columns : 0;
  } else if (options.out != nullptr && options.out->buffer == out.buffer) {
    out.captured_drafts = options.out->captured_drafts;
  }
  if (out.captured_drafts) out.ready = nullptr;  // a replay may write it after any event

  if (options.commit && !capturing) {
    staged_.reset();
    for (const int slot : batch->slots) {
      if (slot >= 0) requests_.record(slot)->request.deliver_prompt_scores();
    }
  }
  if (options.out != nullptr) *options.out = out;
  return out;
}

}  // namespace samedraw
