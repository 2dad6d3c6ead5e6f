// Which request has which slot, and the tables of slots in the backend's memory.
#pragma once

#include <unordered_map>

#include "runner/requests/stored_request.h"
#include "runner/steps/scratch_budget.h"
#include "samedraw/runner.h"

namespace samedraw {

class RequestTable {
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  using SlotById = std::unordered_map<std::string, int, Hash, std::equal_to<>>;

 public:
  struct Record {
    StoredRequest request;
    // Tells this request from others that have had its slot.
    std::uint64_t serial;
    // An upper bound on the history's length. The host never waits for a GPU to learn the real one.
    std::int64_t length_bound;
    // The tokens that the latest `reserve` made room for. Their step may not have run yet.
    int last_reserved = 0;
    std::uint64_t last_lookup = 0;
    Plan plan = plan_for(request.slot());
  };

  // A request that has all of its memory, and no slot yet.
  struct Arrival {
    std::unique_ptr<Record> record;
    SlotById::node_type name;
  };

  RequestTable(const RunnerConfig& config, std::shared_ptr<Backend> backend,
               ScratchBudget& scratch);

  void add(std::string_view id, std::span<const std::int32_t> prompt, const SamplingParams& params,
           std::span<const std::int32_t> output, std::optional<std::uint32_t> position);
  void remove(std::string_view id);
  void fail(std::string_view id, std::string_view message);

  // Several changes as one. `build` checks a request and takes its memory, and changes no other.
  // The caller of `replace` has checked the ids, and that the arrivals fit after the removals.
  Arrival build(std::string_view id, std::span<const std::int32_t> prompt,
                const SamplingParams& params, std::span<const std::int32_t> output,
                std::optional<std::uint32_t> position);
  void replace(std::span<const std::string_view> removed, std::span<Arrival> added);

  [[nodiscard]] int size() const { return static_cast<int>(slot_by_id_.size()); }
  [[nodiscard]] bool contains(std::string_view id) const { return slot_by_id_.contains(id); }
  [[nodiscard]] std::vector<std::string_view> ids() const;
  [[nodiscard]] int slot_of(std::string_view id) const;
  // -1 for an idle row. Refuses an id that is unknown or repeated.
  std::vector<int> slots_of(const std::vector<ReqId>& ids);
  // Null for a free slot.
  [[nodiscard]] Record* record(int slot) const { return slot < 0 ? nullptr : records_[slot].get(); }

  // The real length where the host can read it, else the bound.
  [[nodiscard]] std::int64_t length_at_most(int slot) const;
  // Makes room for `count` more tokens, and counts them in the bound.
  void reserve(int slot, int count);
  // For tokens that will not stay. Returns the length that there is room for.
  std::int64_t make_room(int slot, int count);
  // Whether adding or undoing `count` tokens one by one would cost more than a rebuild.
  [[nodiscard]] bool is_bulk_change(int slot, std::int64_t count) const;
  // These two wait for the device.
  [[nodiscard]] SlotState state(int slot) const;
  [[nodiscard]] TokenIds output_token_ids(int slot) const;

  [[nodiscard]] Slots slots() const {
    return {as<Slot>(slots_), as<SlotState>(states_), config_.vocab_size};
  }
  [[nodiscard]] std::size_t memory_bytes() const;
  // The scratch memory that covers every request.
  [[nodiscard]] ScratchNeeds needs() const;

 private:
  const RunnerConfig& config_;
  std::shared_ptr<Backend> backend_;
  ScratchBudget& scratch_;
  Buffer slots_;
  Buffer states_;
  std::vector<std::unique_ptr<Record>> records_;
  std::vector<int> free_slots_;
  SlotById slot_by_id_;
  std::uint64_t lookups_ = 0;
};

}  // namespace samedraw
