#include "runner/requests/request_table.h"

#include <atomic>
#include <numeric>
#include <utility>

#include "runner/checks.h"
#include "sampling/support/refuse.h"

namespace samedraw {

RequestTable::RequestTable(const RunnerConfig& config, std::shared_ptr<Backend> backend,
                           ScratchBudget& scratch)
    : config_(config),
      backend_(std::move(backend)),
      scratch_(scratch),
      slots_(backend_->allocate(sizeof(Slot) * config.max_num_reqs)),
      states_(backend_->allocate(sizeof(SlotState) * config.max_num_reqs)),
      records_(config.max_num_reqs),
      free_slots_(config.max_num_reqs) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void RequestTable::add(std::string_view id, std::span<const std::int32_t> prompt,
                       const SamplingParams& params, std::span<const std::int32_t> output,
                       std::optional<std::uint32_t> position) {
  check_new(id, contains(id), size(), config_);
  Pending pending = build(id, prompt, params, output, position);
  replace({}, {&pending, 1});
}

RequestTable::Pending RequestTable::build(std::string_view id, std::span<const std::int32_t> prompt,
                                          const SamplingParams& params,
                                          std::span<const std::int32_t> output,
                                          std::optional<std::uint32_t> position) {
  static std::atomic<std::uint64_t> serials = 0;
  auto record = std::make_unique<Record>(
      Record{StoredRequest(config_, backend_, id, prompt, params, output, position), ++serials,
             std::ssize(prompt) + std::ssize(output)});
  scratch_.reserve_for_request(record->request.needs());
  SlotById one;
  return {std::move(record), one.extract(one.emplace(id, -1).first)};
}

void RequestTable::replace(std::span<const std::string_view> removed, std::span<Pending> added) {
  // With this room, inserting a new request's node allocates nothing.
  if (const std::size_t most = size() + added.size(); most > slot_by_id_.bucket_count())
    slot_by_id_.reserve(2 * most);
  for (const std::string_view id : removed) {
    const int slot = slot_of(id);
    slot_by_id_.erase(slot_by_id_.find(id));
    records_[slot].reset();
    free_slots_.push_back(slot);
  }
  for (Pending& pending : added) {
    const int slot = pending.node.mapped() = free_slots_.back();
    const StoredRequest& request = pending.record->request;
    backend_->upload(as<Slot>(slots_) + slot, &request.slot(), sizeof(Slot));
    backend_->upload(as<SlotState>(states_) + slot, &request.initial_state(), sizeof(SlotState));
    slot_by_id_.insert(std::move(pending.node));
    records_[slot] = std::move(pending.record);
    free_slots_.pop_back();
  }
  if (!removed.empty() && size() == 0) scratch_.after_last_request();
}

void RequestTable::fail(std::string_view id, std::string_view message) {
  const int slot = slot_of(id);
  StoredRequest& request = record(slot)->request;
  std::shared_ptr<const RequestInfo> info = request.info_with_error(message);
  // Only these two members are uploaded, since the host does not know the rest of the state.
  SlotState failed{};
  failed.finish = FinishReason::error;
  failed.fault = Fault::failed_by_caller;
  static_assert(offsetof(SlotState, fault) == offsetof(SlotState, finish) + sizeof(FinishReason));
  const auto* ending = reinterpret_cast<const std::byte*>(&failed) + offsetof(SlotState, finish);
  backend_->upload(&as<SlotState>(states_)[slot].finish, ending,
                   sizeof(FinishReason) + sizeof(Fault));
  request.set_info(std::move(info));
}

std::vector<std::string_view> RequestTable::ids() const {
  std::vector<std::string_view> ids;
  ids.reserve(slot_by_id_.size());
  for (const auto& [id, slot] : slot_by_id_) ids.emplace_back(id);
  return ids;
}

int RequestTable::slot_of(std::string_view id) const {
  const auto found = slot_by_id_.find(id);
  if (found == slot_by_id_.end()) refuse_unknown(id);
  return found->second;
}

std::vector<int> RequestTable::slots_of(const std::vector<ReqId>& ids) {
  ++lookups_;
  std::vector<int> slots(ids.size(), -1);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (const ReqId& id = ids[i]) {
      slots[i] = slot_of(*id);
      if (std::exchange(record(slots[i])->last_lookup, lookups_) == lookups_) {
        refuse("request '", *id, "' is repeated in req_ids");
      }
    }
  }
  return slots;
}

SlotState RequestTable::state(int slot) const {
  SlotState state{};
  backend_->download(&state, as<SlotState>(states_) + slot, sizeof state);
  return state;
}

TokenIds RequestTable::output_token_ids(int slot) const {
  const Slot& stored = record(slot)->request.slot();
  TokenIds output(state(slot).length - stored.prompt_length);
  if (!output.empty())
    backend_->download(output.data(), stored.history.tokens + stored.prompt_length,
                       4 * output.size());
  return output;
}

std::size_t RequestTable::memory_bytes() const {
  std::size_t bytes = (sizeof(Slot) + sizeof(SlotState)) * config_.max_num_reqs;
  for (const auto& [id, slot] : slot_by_id_) bytes += record(slot)->request.memory_bytes();
  return bytes;
}

ScratchNeeds RequestTable::needs() const {
  ScratchNeeds all;
  for (const auto& [id, slot] : slot_by_id_) all = all | record(slot)->request.needs();
  return all;
}

}  // namespace samedraw
