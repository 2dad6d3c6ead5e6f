// All ranks' removals and arrivals, as one change to the runner that samples for them.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "dp/request_wire.h"
#include "runner/locked_runner.h"

namespace samedraw::dp {

class MergedChanges {
 public:
  // Checks the steps, which are by rank, and takes the arrivals' memory. No request changes.
  MergedChanges(LockedRunner& runner, std::span<const ReceivedStep> steps, OnError on_error);

  // By rank, the requests that `OnError::fail` has failed.
  [[nodiscard]] std::span<const RequestErrors> errors() const { return errors_; }
  void apply() { runner_.replace(removed_); }

 private:
  void remove(std::size_t rank, const RankStep& step);
  void add(std::size_t rank, const RankStep& step);
  void list(std::size_t rank, const RankStep& step);

  // Runs `work` for one request, and deals with what it throws as `OnError` says.
  void attempt(std::size_t rank, std::string_view id, const std::function<void()>& work);
  // Once the changes so far are applied.
  [[nodiscard]] bool contains(std::string_view id) const;

  LockedRunner& runner_;
  OnError on_error_;
  std::vector<RequestErrors> errors_;
  std::vector<std::string_view> removed_;
  int arrivals_ = 0;
  std::unordered_map<std::string_view, bool> changed_;
  std::unordered_set<std::string_view> listed_;
};

}  // namespace samedraw::dp
