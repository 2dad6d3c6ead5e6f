// All ranks' removals and new requests, as one change to the runner that samples for them.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "runner/locked_runner.h"
#include "samedraw/dp/merged_batch.h"

namespace samedraw::dp {

// A rank's step as the sampling rank gets it. `masks` takes the place of `grammar_bitmask`, and has
// only the rows that mask some token.
struct ReceivedStep : RankStep {
  std::map<std::size_t, std::vector<std::int32_t>> masks = {};  // by row

  // What travels: see dp/group/encoding.h.
  static void for_each_member(auto& step, auto visit) {
    visit("a length in req_ids", step.req_ids);
    visit("a length in draft_token_ids", step.draft_token_ids);
    visit("a length in the removed requests", step.removed);
    visit("a length in the added requests", step.added);
    visit("a length in the refused requests", step.refused);
    visit("a length in grammar_bitmask", step.masks);
  }
};

class MergedChanges {
 public:
  // Checks each rank's step, and takes the new requests' memory. Only `apply` changes the runner.
  MergedChanges(LockedRunner& runner, std::span<const ReceivedStep> steps, OnError on_error);

  // By rank, the requests that `OnError::fail` has failed.
  [[nodiscard]] std::span<const RequestErrors> errors() const { return errors_; }
  void apply() { runner_.replace(removed_); }

 private:
  void remove(std::size_t rank, const RankStep& step);
  void add(std::size_t rank, const RankStep& step);
  void check_entries(std::size_t rank, const RankStep& step);

  // Runs `work` for one request, and deals with what it throws as `OnError` says.
  void attempt(std::size_t rank, std::string_view id, const std::function<void()>& work);
  // Whether the runner will hold the request once the changes so far are applied.
  [[nodiscard]] bool contains(std::string_view id) const;

  LockedRunner& runner_;
  OnError on_error_;
  std::vector<RequestErrors> errors_;
  std::vector<std::string_view> removed_;
  int num_added_ = 0;
  std::unordered_map<std::string_view, bool> is_present_;  // for the ids that are added or removed
  std::unordered_set<std::string_view> listed_;
};

}  // namespace samedraw::dp
