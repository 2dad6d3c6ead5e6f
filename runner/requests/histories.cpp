// The calls of `RequestTable` that grow a request's history, add tokens to it or cut it back.
#include <algorithm>

#include "runner/checks.h"
#include "runner/requests/request_table.h"
#include "sampling/support/refuse.h"

namespace samedraw {

std::int64_t RequestTable::length_at_most(int slot) const {
  return backend_->on_host() ? as<SlotState>(states_)[slot].length : record(slot)->length_bound;
}

void RequestTable::reserve(int slot, int count) {
  Record& entry = *record(slot);
  entry.length_bound = make_room(slot, count);
  entry.last_reserved = count;
}

std::int64_t RequestTable::make_room(int slot, int count) {
  Record& entry = *record(slot);
  const std::int64_t length =
      std::min<std::int64_t>(length_at_most(slot) + count, config_.max_model_len);
  if (entry.request.reserve(length))
    backend_->upload(as<Slot>(slots_) + slot, &entry.request.slot(), sizeof(Slot));
  return length;
}

bool RequestTable::is_bulk_change(int slot, std::int64_t count) const {
  const Slot& stored = record(slot)->request.slot();
  if (!stored.has(Stage::penalties) && stored.history.matches == nullptr) return false;
  // Each token takes a vectorised pass over the history. A rebuild takes one slower pass over the
  // history and one over the vocabulary.
  constexpr int kSlower = 64;
  const std::int64_t length = std::max(length_at_most(slot), count);
  return count * length > kSlower * (length + config_.vocab_size);
}

Buffer RequestTable::allocate_bins() const {
  return backend_->allocate(sizeof(std::uint32_t) * (config_.vocab_size + 1));
}

std::vector<int> RequestTable::slots_to_append(const std::vector<ReqId>& ids,
                                               const IntMatrix& token_ids,
                                               const std::int32_t* counts) {
  std::vector<int> slots = slots_of(ids);
  if (token_ids.rows != std::ssize(slots))
    refuse("token_ids has ", token_ids.rows, " rows, but req_ids has ", slots.size());
  check_range<LimitError>("the width of token_ids", token_ids.columns, 0, kMaxModelLen);
  check_has_data("token_ids", token_ids);
  if (!backend_->on_host()) return slots;  // There a bad token or count fails its own request.
  for (std::int64_t i = 0; i < token_ids.rows; ++i) {
    if (slots[i] < 0) continue;
    const std::int64_t count = counts == nullptr ? token_ids.columns : counts[i];
    check_range("each of counts", count, 0, token_ids.columns);
    check_token_ids("token_ids", {token_ids.row(i), static_cast<std::size_t>(count)},
                    config_.vocab_size);
  }
  return slots;
}

void RequestTable::append(const std::vector<int>& slots, const IntMatrix& token_ids,
                          const std::int32_t* counts) {
  // The host cannot read a GPU's counts, so there each request gets room for a whole row.
  const bool counted = counts != nullptr && backend_->on_host();
  std::vector<bool> in_bulk(slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < 0) continue;
    const int most = counted ? counts[i] : static_cast<int>(token_ids.columns);
    in_bulk[i] = is_bulk_change(slots[i], most);
    reserve(slots[i], most);
  }
  const Buffer slot_ids = uploaded<std::int32_t>(*backend_, slots);
  AppendJob job{this->slots(), size_of(slots), as<std::int32_t>(slot_ids), token_ids, counts, {}};
  if (std::find(in_bulk.begin(), in_bulk.end(), true) == in_bulk.end()) return backend_->run(job);
  // One request at a time, so that they can share a histogram.
  const Buffer bins = allocate_bins();
  job.num_entries = 1;
  for (const bool bulk : in_bulk) {
    job.histogram = {bulk ? as<std::uint32_t>(bins) : nullptr, config_.vocab_size};
    backend_->run(job);
    ++job.slot_ids;
    job.token_ids.data = job.token_ids.row(1);
    if (counts != nullptr) ++job.counts;
  }
}

void RequestTable::truncate(int slot, int output_len) {
  Record& entry = *record(slot);
  const int prompt_length = entry.request.slot().prompt_length;
  check_range("output_len", output_len, 0, length_at_most(slot) - prompt_length);
  const int length = prompt_length + output_len;
  const Buffer bins =
      is_bulk_change(slot, length_at_most(slot) - length) ? allocate_bins() : nullptr;
  if (output_len == 0 && !entry.request.info()->prompt_scores) entry.request.reset_prompt_scores();
  backend_->run(TruncateJob{slots(), slot, length, {as<std::uint32_t>(bins), config_.vocab_size}});
  entry.length_bound = length + entry.last_reserved;
}

}  // namespace samedraw
