// A checked step of a sharded runner: its rows, who samples them, and its messages.
#pragma once

#include "dp/sharded/owners.h"
#include "dp/sharded/rank_rows.h"
#include "dp/sharded/step_messages.h"
#include "runner/locked_runner.h"

namespace samedraw::dp {

class ShardedBatch {
 public:
  // Stands for the rank of an idle row, and of a request that all ranks sample together.
  static constexpr int kNoOwner = -1;

  // Checks the step, and works out who samples each row.
  ShardedBatch(const Group& group, Layout layout, const Owners& all_owners,
               const std::vector<ReqId>& req_ids, const PrepareOptions& options,
               const LockedRunner& runner);
  // Prepares the step on `runner`, and lays out its messages. With `for_graphs` they get room for
  // any batch that a graph of this one could be replayed with.
  void prepare(LockedRunner& runner, const std::vector<ReqId>& req_ids,
               const PrepareOptions& options, bool flat_top_n, bool for_graphs);

  // Has the ranks agree on the step's requests, drafts and logprobs_width.
  void agree(Round& round) const;
  // `agree`, for a run. It also refuses tensors that do not have the rows that the layout needs.
  void check_run(const Group& group, Round& round, const RankLogits& logits,
                 const RunOptions& options) const;
  // Whether some request cannot be sampled from shards, so that its owner must collect whole rows.
  [[nodiscard]] bool moves_rows() const;
  // The arguments with which the runner checks and runs `whole`. This rank may have only some of
  // the step's rows or columns, so the logits are a stand-in of the right shape, which nothing
  // reads.
  [[nodiscard]] Logits whole_logits(const RankLogits& logits) const;
  [[nodiscard]] RunOptions whole_options(RunOptions options) const;

  Layout layout;
  std::int64_t rows = 0;
  bool drafts_on_device = false;
  bool capturable = false;
  std::vector<int> owners;  // by entry of `req_ids`
  // By rank: how many requests it samples alone, and their rows.
  std::vector<std::size_t> requests_of;
  std::vector<RowNumbers> rows_of;
  // The step as one runner would take it.
  std::shared_ptr<const Batch> whole;
  // The part of `whole` that this rank samples alone. Null if it has none, unless a graph's later
  // replay may give it some.
  std::shared_ptr<const Batch> own;
  StepMessages messages;

 private:
  void pick_own(LockedRunner& runner);

  int rank_;
  std::vector<ShardPlan> plans_;  // by entry
  std::vector<Claim> claims_;
};

// Request ids as text, for `Round::agree`.
std::string describe(const std::vector<ReqId>& req_ids);

}  // namespace samedraw::dp
