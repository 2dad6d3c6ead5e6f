// A runner's requests: which one has which slot, and the tables of slots in the backend's memory.
// The calls that change a history's length are defined in histories.cpp.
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
    // Tells this request from earlier ones in the same slot.
    std::uint64_t serial;
    // An upper bound on the history's length. The host never waits for a GPU to learn the real one.
    std::int64_t length_bound;
    // The tokens that the latest `reserve` made room for. Their step may not have run yet.
    int last_reserved = 0;
    // The last call of `slots_of` that named the request, which is how that finds a repeated id.
    std::uint64_t last_lookup = 0;
    Plan plan = plan_for(request.slot());
  };

  // A new request that has all of its memory, and no slot yet.
  struct Pending {
    std::unique_ptr<Record> record;
    SlotById::node_type node;
  };

  RequestTable(const RunnerConfig& config, std::shared_ptr<Backend> backend,
               ScratchBudget& scratch);

  void add(std::string_view id, std::span<const std::int32_t> prompt, const SamplingParams& params,
           std::span<const std::int32_t> output, std::optional<std::uint32_t> position);
  void remove(std::string_view id) { replace({&id, 1}, {}); }
  void fail(std::string_view id, std::string_view message);

  // These two add and remove several requests, all or none. `build` does all that can fail for a
  // new request: it checks it and takes its memory. The caller of `replace` has checked the ids,
  // and that there is a slot for each new request after the removals.
  Pending build(std::string_view id, std::span<const std::int32_t> prompt,
                const SamplingParams& params, std::span<const std::int32_t> output,
                std::optional<std::uint32_t> position);
  void replace(std::span<const std::string_view> removed, std::span<Pending> added);

  [[nodiscard]] int size() const { return static_cast<int>(slot_by_id_.size()); }
  [[nodiscard]] bool contains(std::string_view id) const { return slot_by_id_.contains(id); }
  [[nodiscard]] std::vector<std::string_view> ids() const;
  [[nodiscard]] int slot_of(std::string_view id) const;
  // -1 for an idle row. Refuses an id that is unknown or repeated.
  std::vector<int> slots_of(const std::vector<ReqId>& ids);
  // Null for a free slot, and for -1.
  [[nodiscard]] Record* record(int slot) const { return slot < 0 ? nullptr : records_[slot].get(); }
  [[nodiscard]] StoredRequest& request(std::string_view id) const {
    return record(slot_of(id))->request;
  }

  // Makes room for `count` more tokens in a history, and adds them to its `length_bound`.
  void reserve(int slot, int count);
  // The same for tokens that will be taken out again, so the bound stays. Returns the length that
  // the history has room for.
  std::int64_t make_room(int slot, int count);
  // Checks the arguments of `Runner::append`, and returns the slots to give to `append`.
  std::vector<int> slots_to_append(const std::vector<ReqId>& ids, const IntMatrix& token_ids,
                                   const std::int32_t* counts);
  void append(const std::vector<int>& slots, const IntMatrix& token_ids,
              const std::int32_t* counts);
  void truncate(int slot, int output_len);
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
  // The history's real length if the host can read it, and otherwise its `length_bound`.
  [[nodiscard]] std::int64_t length_at_most(int slot) const;
  // Whether to rebuild a request's penalty counts and suffix matches from its whole history. That
  // is quicker than updating them for each of many tokens.
  [[nodiscard]] bool is_bulk_change(int slot, std::int64_t count) const;
  // The memory of the `Histogram` that a rebuild counts tokens in.
  [[nodiscard]] Buffer allocate_bins() const;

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
