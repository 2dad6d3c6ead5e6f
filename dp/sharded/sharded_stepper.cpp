#include "dp/sharded/sharded_stepper.h"

#include <bit>

#include "runner/checks.h"

namespace samedraw::dp {

ShardedStepper::ShardedStepper(Group& group, Layout layout, bool allows_graphs,
                               const Owners& owners, Runner& runner)
    : group_(group),
      layout_(layout),
      allows_graphs_(allows_graphs),
      owners_(owners),
      runner_(runner) {}

std::shared_ptr<const ShardedBatch> ShardedStepper::prepare(const std::vector<ReqId>& req_ids,
                                                            const PrepareOptions& options,
                                                            bool for_step) {
  if (options.out != nullptr && !allows_graphs_) {
    refuse(
        "prepare's out is for captured steps, and a sharded step cannot be captured without "
        "lockstep");
  }
  LockedRunner runner(runner_);
  const bool for_graphs = allows_graphs_ && !for_step && !runner.backend()->on_host();
  auto batch = std::make_shared<ShardedBatch>(group_, layout_, owners_, req_ids, options, runner);
  if (options.out != nullptr && options.out->captured_drafts) check_replay(*batch, *options.out);
  batch->prepare(runner, req_ids, options, for_step || options.flat_top_n, for_graphs);
  return batch;
}

ShardedStepper::Shares ShardedStepper::shares_of(const ShardedBatch& batch) {
  Shares shares;
  for (std::size_t rank = 0; rank < batch.rows_of.size(); ++rank)
    shares.emplace_back(batch.requests_of[rank], batch.rows_of[rank].size());
  return shares;
}

void ShardedStepper::check_replay(const ShardedBatch& batch, const Output& out) const {
  if (batch.moves_rows())
    refuse("a step in which a request's rows move to its owner cannot be replayed into out");
  const auto captured = captured_shares_.find(out.buffer.get());
  if (captured != captured_shares_.end() && captured->second != shares_of(batch)) {
    refuse(
        "in layout 'rows', each rank must own as many requests and rows as in the run that was "
        "captured with out");
  }
}

Buffer ShardedStepper::memory_for(Backend& backend, const ShardedBatch& batch, int width) {
  const std::size_t bytes = StepMemory(batch, group_.rank(), width, nullptr).bytes;
  if (!batch.capturable) return backend.allocate(bytes);
  Buffer& fixed = fixed_memory_[std::bit_ceil(bytes)];
  if (!fixed) fixed = backend.allocate(std::bit_ceil(bytes));
  return fixed;
}

void ShardedStepper::upload_for_replay(const ShardedBatch& batch, std::uint64_t calls) {
  if (!batch.capturable) return;
  LockedRunner runner(runner_);
  Backend& backend = *runner.backend();
  const int width = runner.config().vocab_size;
  const Buffer buffer = memory_for(backend, batch, width);
  StepMemory(batch, group_.rank(), width, buffer.get()).upload(backend, batch.messages, calls);
  if (batch.own) runner.upload_part(batch.own);
}

void ShardedStepper::check_run(Round& round, const ShardedBatch& batch, const RankLogits& logits,
                               const RunOptions& options) {
  if (options.batch_processor) refuse("a sharded step cannot take a batch_processor");
  batch.check_run(group_, round, logits, options);
  // The output's layout settles the sizes of the messages.
  round.agree("the size of the output", batch.whole->manifest->bytes());
  const LockedRunner runner(runner_);
  const int vocab_size = runner.config().vocab_size;
  if (layout_ == Layout::vocab) {
    check_slice(group_, round, logits, vocab_size);
  } else {
    check_logits(logits, vocab_size);
    check_bitmask(options.grammar_bitmask, logits.rows, vocab_size);
  }
  runner.check_run(*batch.whole, batch.whole_logits(logits), batch.whole_options(options));
  if (batch.capturable || !runner.backend()->capturing()) return;
  refuse(allows_graphs_
             ? "a step in which a request's rows move to its owner cannot be captured in a graph"
             : "a sharded step can be captured in a graph only with lockstep");
}

std::size_t ShardedStepper::memory_bytes() const {
  const LockedRunner lock(runner_);
  std::size_t bytes = 0;
  for (const auto& [size, buffer] : fixed_memory_) bytes += buffer ? size : 0;
  return bytes;
}

}  // namespace samedraw::dp
