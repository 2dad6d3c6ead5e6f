// A sharded runner's steps. Every rank keeps a copy of every request. The ranks exchange two
// messages at most, and each then writes and commits the whole step.
#pragma once

#include "dp/sharded/sharded_batch.h"

namespace samedraw::dp {

class ShardedStepper {
 public:
  // A graph can capture a step only with `allows_graphs`.
  ShardedStepper(Group& group, Layout layout, bool allows_graphs, const Owners& owners,
                 Runner& runner);

  // With `for_step` the batch is run at once, and no graph captures it.
  std::shared_ptr<const ShardedBatch> prepare(const std::vector<ReqId>& req_ids,
                                              const PrepareOptions& options, bool for_step);
  // Uploads a batch for a graph's next replay. `calls` is `CallAgreement::digest`, which the step's
  // messages carry.
  void upload_for_replay(const ShardedBatch& batch, std::uint64_t calls);

  // Makes every check that `run` depends on. No request changes.
  void check_run(Round& round, const ShardedBatch& batch, const RankLogits& logits,
                 const RunOptions& options);
  Output run(const ShardedBatch& batch, const RankLogits& logits, const RunOptions& options,
             std::uint64_t calls);

  [[nodiscard]] std::size_t memory_bytes() const;

 private:
  class Run;

  // Memory for a `StepMemory`. A batch that a graph may capture gets it at a fixed address.
  Buffer memory_for(Backend& backend, const ShardedBatch& batch, int width);
  // Refuses a batch that the graph which writes `out` cannot be replayed with.
  void check_replay(const ShardedBatch& batch, const Output& out) const;

  Group& group_;
  Layout layout_;
  bool allows_graphs_;
  const Owners& owners_;
  Runner& runner_;
  // For batches that a graph may capture, by size. None is moved or freed.
  std::map<std::size_t, Buffer> fixed_memory_;
  // In `Layout::rows`, a graph fixes how many requests and rows each rank has. This keeps those
  // numbers for each captured output.
  using Shares = std::vector<std::pair<std::size_t, std::size_t>>;
  static Shares shares_of(const ShardedBatch& batch);
  std::map<const std::byte*, Shares> captured_shares_;
};

}  // namespace samedraw::dp
