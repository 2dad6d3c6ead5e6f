#include "runner/steps/stepper.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runner/checks.h"
#include "samedraw/limits.h"
#include "sampling/row/row.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// How many columns the table of logprobs must have, for a batch whose largest top n is `widest`.
// With 0 the table grows as entries are added, and a top n that is too wide for it is stored flat.
int fixed_columns(const PrepareOptions& options, bool flat_top_n, int widest) {
  if (const auto width = options.logprobs_width) {
    check_range<LimitError>("logprobs_width", *width, 0, kMaxVocabSize);
    if (widest > *width)
      refuse("logprobs_width is ", *width, ", but a request asks for ", widest, " logprobs");
    return 1 + *width;
  }
  return widest == 0 || (flat_top_n && options.out == nullptr) ? 0 : 1 + widest;
}

// Gives the manifest of `batch` the layout in which a captured launch writes `out`, and refuses a
// batch that the launch cannot serve. That layout has no flat top n.
void fit_into(Manifest& manifest, const Batch& batch, const Output& out) {
  if (!out.manifest) refuse("prepare's out must come from an earlier run");
  if (batch.processed_rows > 0) refuse("a step with logits processors cannot be replayed into out");
  const Manifest& room = *out.manifest;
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
  if (const auto most = out.captured_drafts; most && batch.max_device_drafts > *most) {
    refuse("the captured run reads ", *most, " drafts a request from a tensor, but num_drafts has ",
           batch.max_device_drafts);
  }
  manifest.max_tokens = room.max_tokens;
  manifest.shape = have;
}

// The most that a step uploads. First come its entries. If it has drafts, they are followed by the
// index of each row's entry, and then by the drafts that came as lists.
std::size_t upload_bytes(const Manifest& manifest) {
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

// The request's plan for a row that gives only a token, and no logprobs.
Plan plan_for_token(Slot slot) {
  slot.report = {};
  return plan_for(slot);
}

}  // namespace

Stepper::Stepper(const RunnerConfig& config, std::shared_ptr<Backend> backend,
                 RequestTable& requests, ScratchBudget& scratch)
    : config_(config), backend_(std::move(backend)), requests_(requests), scratch_(scratch) {}

std::shared_ptr<Batch> Stepper::new_batch(const std::vector<ReqId>& req_ids) {
  auto batch = std::make_shared<Batch>();
  batch->owner = this;
  batch->slots = requests_.slots_of(req_ids);
  batch->serials.reserve(req_ids.size());
  for (const int slot : batch->slots)
    batch->serials.push_back(slot < 0 ? 0 : requests_.record(slot)->serial);
  return batch;
}

std::shared_ptr<const Batch> Stepper::prepare(const std::vector<ReqId>& req_ids,
                                              const PrepareOptions& options, bool flat_top_n) {
  const std::vector<int> draft_counts = checked_draft_counts(req_ids, options, config_.vocab_size);
  check_out(options.out, *backend_);
  const std::shared_ptr<Batch> batch = new_batch(req_ids);
  batch->host_drafts = options.draft_token_ids;
  int widest = 0;
  for (const int slot : batch->slots) {
    if (slot >= 0) widest = std::max(widest, requests_.record(slot)->request.slot().report.top_n);
  }
  const auto manifest = std::make_shared<Manifest>(config_.vocab_size, req_ids.size(),
                                                   fixed_columns(options, flat_top_n, widest));
  batch->manifest = manifest;
  for (std::size_t i = 0; i < req_ids.size(); ++i) {
    const RequestTable::Record* record = requests_.record(batch->slots[i]);
    const int drafts = draft_counts.empty() ? 0 : draft_counts[i];
    manifest->add(record == nullptr ? nullptr : record->request.info(), 1 + drafts);
    check_range<LimitError>("a step's number of rows", manifest->shape.rows, 0, kMaxRows);
    if (record != nullptr && record->request.has_processors()) batch->processed_rows += 1 + drafts;
    if (!options.num_drafts.empty())
      batch->max_device_drafts = std::max(batch->max_device_drafts, drafts);
  }
  if (options.out == nullptr) {
    upload(batch);
    return batch;
  }

  Output& out = *options.out;
  fit_into(*manifest, *batch, out);
  // An output of `step` with a flat top n needs more room. No graph has captured its memory.
  Buffer buffer =
      out.manifest->shape.top > 0 ? output_memory(manifest->bytes(), nullptr) : out.buffer;
  upload(batch);
  backend_->wait_for_uses(buffer);
  out.buffer = std::move(buffer);
  out.manifest = manifest;
  out.ready = nullptr;
  return batch;
}

std::shared_ptr<const Batch> Stepper::prepare_proposal(const std::vector<ReqId>& req_ids,
                                                       int max_drafts) {
  check_range<LimitError>("a step's number of rows", std::ssize(req_ids), 0, kMaxRows);
  const std::shared_ptr<Batch> batch = new_batch(req_ids);
  batch->earlier_drafts = max_drafts;
  const auto manifest = std::make_shared<Manifest>(config_.vocab_size, req_ids.size());
  batch->manifest = manifest;
  for (const int slot : batch->slots) {
    manifest->add(nullptr, 1);  // as an idle row, which leaves no room for logprobs
    if (slot < 0) continue;
    const StoredRequest& request = requests_.record(slot)->request;
    manifest->entries.back().request = request.info();
    if (request.has_processors()) ++batch->processed_rows;
  }
  entries_on_device(batch, {});
  return batch;
}

std::shared_ptr<const Batch> Stepper::part_of(const Batch& whole, const std::vector<bool>& picked,
                                              bool in_place) {
  const Manifest& all = *whole.manifest;
  auto manifest = std::make_shared<Manifest>(all.vocab_size, picked.size());
  manifest->max_tokens = all.max_tokens;
  manifest->shape = all.shape;
  auto part = std::make_shared<Batch>();
  part->owner = this;
  part->is_part = true;
  Place next;
  for (std::size_t i = 0; i < picked.size(); ++i) {
    if (!picked[i] && !in_place) continue;
    Manifest::Entry entry = all.entries[i];
    if (!in_place) {
      entry.place = next;
      next = next.after(entry.rows, entry.request->report, all.vocab_size, all.shape.columns);
    }
    part->slots.push_back(picked[i] ? whole.slots[i] : -1);
    part->serials.push_back(whole.serials[i]);
    if (!whole.host_drafts.empty()) part->host_drafts.push_back(whole.host_drafts[i]);
    if (picked[i] && requests_.record(whole.slots[i])->request.has_processors())
      part->processed_rows += entry.rows;
    manifest->entries.push_back(std::move(entry));
  }
  if (!in_place) manifest->shape.rows = next.row;
  part->manifest = std::move(manifest);
  return part;
}

std::byte* Stepper::device_buffer_for(const Manifest& manifest) {
  const std::size_t most = upload_bytes(manifest);
  std::size_t room = config_.max_num_reqs * sizeof(Entry);
  while (room < most) room *= 2;
  Buffer& buffer = device_buffers_[room];
  if (!buffer) buffer = backend_->allocate(room);
  return buffer.get();
}

std::size_t Stepper::memory_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [room, buffer] : device_buffers_) bytes += buffer ? room : 0;
  return bytes;
}

void Stepper::upload(const std::shared_ptr<const Batch>& batch, bool for_batch_processor) {
  const bool has_room = std::exchange(uploaded_, nullptr) == batch || batch->is_part;
  const std::vector<Manifest::Entry>& entries = batch->manifest->entries;
  if (!has_room) scratch_.start_step(batch->manifest->shape.rows, requests_);
  const auto rows = static_cast<std::size_t>(batch->manifest->shape.rows);
  const std::size_t row_map_at = entries.size() * sizeof(Entry);
  const bool has_row_map = rows > entries.size();
  std::size_t drafts_at = row_map_at + (has_row_map ? 4 * rows : 0);
  std::size_t bytes = drafts_at;
  for (const TokenIds& drafts : batch->host_drafts) bytes += 4 * drafts.size();
  std::byte* device_buffer = device_buffer_for(*batch->manifest);

  SAMEDRAW_CHECK(bytes <= upload_bytes(*batch->manifest), "a batch fits its device buffer");
  host_buffer_.resize(bytes);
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
      if (for_batch_processor) {
        entry.processed_row = static_cast<int>(entry.place.row);
      } else if (record.request.has_processors()) {
        entry.processed_row = std::exchange(processed_rows, processed_rows + entries[i].rows);
      }
    }
    if (!batch->host_drafts.empty() && entry.num_drafts > 0) {
      const TokenIds& drafts = batch->host_drafts[i];
      entry.drafts = reinterpret_cast<const std::int32_t*>(device_buffer + drafts_at);
      std::memcpy(&host_buffer_[drafts_at], drafts.data(), 4 * drafts.size());
      drafts_at += 4 * drafts.size();
    }
    std::memcpy(&host_buffer_[i * sizeof entry], &entry, sizeof entry);
    if (has_row_map) {
      std::fill_n(reinterpret_cast<std::int32_t*>(&host_buffer_[row_map_at]) + entry.place.row,
                  entries[i].rows, static_cast<std::int32_t>(i));
    }
  }
  if (bytes > 0) backend_->upload(device_buffer, host_buffer_.data(), bytes);
  uploaded_ = batch;
  uploaded_for_batch_processor_ = for_batch_processor;
}

const Entry* Stepper::entries_on_device(const std::shared_ptr<const Batch>& batch,
                                        const RunOptions& options) {
  const bool for_batch_processor = options.batch_processor != nullptr;
  const bool is_there = uploaded_ == batch && uploaded_for_batch_processor_ == for_batch_processor;
  if (!is_there && !backend_->capturing()) upload(batch, for_batch_processor);
  return reinterpret_cast<const Entry*>(device_buffer_for(*batch->manifest));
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

// The batch's manifest, with any prompt scores or error message that a request has got since.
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

StepJob Stepper::job_for(const Batch& batch, const Logits& logits, const RunOptions& options,
                         const Output& out, bool capturing) const {
  StepJob job{};
  job.slots = requests_.slots();
  job.num_entries = static_cast<int>(batch.slots.size());
  job.mode = options.commit ? StepMode::commit : StepMode::peek;
  job.logits = logits;
  job.grammar = options.grammar_bitmask;
  job.drafts = options.draft_token_ids;
  job.outcomes = out.outcomes();
  job.table = out.stored_table();
  if (!config_.watermark) return job;
  job.marked = job.wide_marked = capturing;  // a graph serves whichever requests come later
  for (const int slot : batch.slots) {
    const RequestTable::Record* record = requests_.record(slot);
    if (record == nullptr) continue;
    job.marked = job.marked || record->request.slot().watermark.width > 0;
    job.wide_marked = job.wide_marked || record->plan.wide_marked_draw;
  }
  return job;
}

Output Stepper::run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                    const RunOptions& options, float* trace,
                    const std::function<void(const StepJob&)>& launch) {
  if (!batch) refuse("run needs a batch from prepare");
  check_run(*batch, logits, options);
  const bool capturing = backend_->capturing();
  const Entry* entries = entries_on_device(batch, options);
  const ScratchNeeds needs{config_.vocab_size, logits.rows,
                           options.grammar_bitmask.data != nullptr || options.batch_processor};
  // A capture cannot allocate, so a caller first warms up with a grammar and `commit` off. The
  // scratch memory of such a run must never be given back.
  const bool may_be_captured =
      needs.edits && !options.commit && trace == nullptr && !options.batch_processor;
  if (capturing || may_be_captured) {
    scratch_.pin(needs);
  } else {
    scratch_.reserve(needs);
  }

  Output out{backend_, output_memory(batch->manifest->bytes(), options.out), batch->manifest};
  StepJob job = job_for(*batch, logits, options, out, capturing);
  job.entries = entries;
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
    uploaded_.reset();
    for (const int slot : batch->slots) {
      if (slot >= 0) requests_.record(slot)->request.deliver_prompt_scores();
    }
  }
  if (options.out != nullptr) *options.out = out;
  return out;
}

}  // namespace samedraw
