#include "runner/requests/stored_request.h"

#include <algorithm>

#include "runner/checks.h"
#include "runner/requests/penalty_counts.h"
#include "sampling/row/team.h"
#include "sampling/rules/history.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

PromptReport checked_prompt_report(const RunnerConfig& config, std::size_t prompt_length,
                                   const SamplingParams& params, IdSpan output) {
  check_request(config, prompt_length, params, output);
  return {params, static_cast<int>(prompt_length), config.vocab_size};
}

}  // namespace

StoredRequest::StoredRequest(const RunnerConfig& config, std::shared_ptr<Backend> backend,
                             std::string_view id, std::span<const std::int32_t> prompt,
                             const SamplingParams& params, std::span<const std::int32_t> output,
                             std::optional<std::uint32_t> position)
    : backend_(std::move(backend)),
      vocab_size_(config.vocab_size),
      masks_nans_(config.on_nan == OnNan::mask),
      processors_(params.logits_processors),
      prompt_(checked_prompt_report(config, prompt.size(), params, output)) {
  const auto prompt_length = static_cast<int>(prompt.size());
  SlotBuilder builder(config, params, id, prompt);
  const int longest = longest_history(config, builder, prompt_, prompt_length + size_of(output));
  arrays_ = uploaded<std::int32_t>(*backend_, builder.arrays());
  arrays_bytes_ = 4 * builder.arrays().size();
  slot_ = builder.slot_at(as<std::int32_t>(arrays_));
  if (longest < slot_.most_tokens) {
    slot_.most_tokens = longest;
    slot_.when_full = Fault::memory_limit;
  }
  upload_history(builder.slot_at(builder.arrays().data()), prompt, output);
  if (position)
    slot_.position_offset = *position - static_cast<std::uint32_t>(initial_state_.length);
  info_ = std::make_shared<RequestInfo>(
      RequestInfo{std::string(id), slot_.report, {}, {}, prompt_length});
  if (has_processors()) prompt_for_processors_.assign(prompt.begin(), prompt.end());
  prompt_named_ids_ = uploaded<std::int32_t>(*backend_, prompt_.named_ids(params));
  if (output.empty()) reset_prompt_scores();
}

ScratchNeeds StoredRequest::needs() const {
  ScratchNeeds needs = needs_of(slot_, vocab_size_);
  needs.long_lists = needs.long_lists || needs_long_lists(prompt_.options);
  return needs;
}

void StoredRequest::upload_history(const Slot& host_slot, std::span<const std::int32_t> prompt,
                                   std::span<const std::int32_t> output) {
  const auto length = static_cast<int>(prompt.size() + output.size());
  const HistoryShape shape(slot_, std::max(capacity_for(length), length), vocab_size_);
  // The history is built on the host: in place for the CPU, and for a GPU in a copy to upload.
  const bool in_place = backend_->on_host();
  std::vector<std::int32_t> copy(in_place ? 0 : shape.cells());
  if (in_place) history_ = backend_->allocate(4 * shape.cells());
  Slot slot = host_slot;
  slot.history = shape.at(in_place ? as<std::int32_t>(history_) : copy.data());
  std::int32_t* prompt_end =
      std::transform(prompt.begin(), prompt.end(), slot.history.tokens,
                     [size = vocab_size_](int id) { return id >= 0 && id < size ? id : -1; });
  std::copy(output.begin(), output.end(), prompt_end);

  SlotState state{};
  state.length = length;
  if (slot.has(Stage::penalties)) state.num_counted = count_by_sorting(slot, length, vocab_size_);
  SerialTeam<> team;
  Request request(team, slot, state);
  request.rebuild_markers();
  request.update_finish_reason();
  initial_state_ = request.state();

  if (!in_place) history_ = uploaded<std::int32_t>(*backend_, copy);
  slot_.history = shape.at(as<std::int32_t>(history_));
}

int StoredRequest::capacity_for(std::int64_t length) const {
  const int limit =
      std::min(slot_.stopping.on ? slot_.stopping.max_length : kUnbounded, slot_.most_tokens);
  return static_cast<int>(std::min<std::int64_t>(length + length / 4 + 256, limit));
}

bool StoredRequest::reserve(std::int64_t length) {
  const History old = slot_.history;
  if (length <= old.capacity || capacity_for(length) <= old.capacity) return false;
  const HistoryShape from(slot_, old.capacity, vocab_size_);
  const HistoryShape to(slot_, capacity_for(length), vocab_size_);
  Buffer buffer = backend_->allocate(4 * to.cells());
  const History grown = to.at(as<std::int32_t>(buffer));
  const auto move = [&](std::int32_t* History::*array, std::size_t cells) {
    if (cells > 0) backend_->copy(grown.*array, old.*array, 4 * cells);
  };
  move(&History::tokens, from.tokens);
  move(&History::counted_ids, from.counted);
  move(&History::counts, from.counted);
  move(&History::matches, from.matches);
  history_ = std::move(buffer);
  slot_.history = grown;
  return true;
}

std::size_t StoredRequest::memory_bytes() const {
  return arrays_bytes_ +
         4 * (HistoryShape(slot_, slot_.history.capacity, vocab_size_).cells() +
              prompt_.num_named_ids()) +
         (info_->prompt_scores ? info_->prompt_scores->shape.bytes() : 0);
}

std::shared_ptr<const RequestInfo> StoredRequest::info_with_error(std::string_view message) const {
  auto info = std::make_shared<RequestInfo>(*info_);
  info->error_message = message;
  return info;
}

bool StoredRequest::process(std::span<const std::int32_t> output, std::span<float> row) {
  try {
    for (const LogitsProcessor& processor : processors_)
      processor(prompt_for_processors_, output, row);
    return true;
  } catch (const std::exception& error) {
    info_ = info_with_error(error.what());
    return false;
  }
}

void StoredRequest::set_prompt_scores(std::shared_ptr<const Scores> scores) {
  auto info = std::make_shared<RequestInfo>(*info_);
  info->prompt_scores = std::move(scores);
  info_ = std::move(info);
  prompt_scores_shared_ = false;
}

void StoredRequest::reset_prompt_scores() {
  if (!wants_prompt_scores()) return;
  const TableShape& shape = prompt_.shape;
  Buffer buffer = backend_->allocate(shape.bytes());
  backend_->fill(buffer.get(), 0, shape.bytes() / 4);
  set_prompt_scores(std::make_shared<Scores>(
      Scores{backend_, std::move(buffer), vocab_size_, prompt_.options, shape}));
}

void StoredRequest::share_prompt_scores() {
  if (!info_->prompt_scores) return;
  auto info = std::make_shared<RequestInfo>(*info_);
  info->prompt_scores = nullptr;
  info_once_delivered_ = std::move(info);
  prompt_scores_shared_ = true;
}

void StoredRequest::deliver_prompt_scores() noexcept {
  if (info_->prompt_scores) info_ = std::move(info_once_delivered_);
}

std::optional<ScoreJob> StoredRequest::prompt_job(const Logits& logits, int start) {
  // Row r scores token start + r + 1.
  const int begin = std::max(start + 1, prompt_.first_token);
  const int end = std::min(start + 1 + static_cast<int>(logits.rows), slot_.prompt_length);
  if (!info_->prompt_scores || begin >= end) return {};
  if (prompt_scores_shared_) {
    auto copy = std::make_shared<Scores>(*info_->prompt_scores);
    copy->buffer = backend_->allocate(copy->shape.bytes());
    backend_->copy(copy->buffer.get(), info_->prompt_scores->buffer.get(), copy->shape.bytes());
    set_prompt_scores(std::move(copy));
  }
  ScoreJob job{};
  job.vocab_size = vocab_size_;
  job.logits = {logits.row(begin - start - 1), logits.dtype, end - begin, logits.stride};
  job.token_ids = slot_.history.tokens + begin;
  job.report = prompt_.options;
  job.named = {as<std::int32_t>(prompt_named_ids_), prompt_.named_stride, -kInfinity};
  job.named.ids = job.named.of(begin - prompt_.first_token);
  job.masks_nans = masks_nans_;
  job.whole_vocab_size = vocab_size_;
  job.table = info_->prompt_scores->table();
  job.place = Place{}.after(begin - prompt_.first_token, prompt_.options, vocab_size_);
  return job;
}

}  // namespace samedraw
