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
  // Prepares it on `runner`, and fills in the rest. With `for_graphs`, its messages get the sizes
  // that suit any batch which a graph of this one can take.
  void prepare(LockedRunner& runner, const std::vector<ReqId>& req_ids,
               const PrepareOptions& options, bool flat_top_n, bool for_graphs);

  void agree(Round& round) const;
  // Refuses tensors that do not have the rows that the layout needs, and agrees on a run.
  void check_run(const Group& group, Round& round, const RankLogits& logits,
                 const RunOptions& options) const;
  // Whether any row's shards go to an owner.
  [[nodiscard]] bool moves_rows() const;

  Layout layout;
  std::int64_t rows = 0;
  bool drafts_on_device = false;
  bool capturable = false;
  std::vector<int> owners;  // by entry of `req_ids`
  // By rank, what it samples alone.
  std::vector<std::size_t> requests_of;
  std::vector<RowNumbers> rows_of;
  // The step as one runner would take it.
  std::shared_ptr<const Batch> whole;
  // The entries that this rank samples alone. Null if it has none, and no graph may give it any.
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
