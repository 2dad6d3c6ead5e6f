// Sampling from shards for one instruction set. As in kernels.cpp, every function that this file
// emits is in that set's namespace, or is a template over a type that is.
#include "sampling/cpu/team.h"
#include "sampling/shards/pipeline.h"

namespace samedraw::SAMEDRAW_ISA {
namespace {

static_assert(kTileStrideUnit % kTileGroup == 0 && sizeof(Choice) == kChoiceBytes);

class CpuShardTeam : public CpuTeam {
 public:
  explicit CpuShardTeam(const Worker& worker) : CpuTeam(worker), first_id_(worker.first_id) {}

  [[nodiscard]] int first_id() const { return first_id_; }

 private:
  int first_id_;
};

}  // namespace

void run_shard(const Worker& worker, const ShardJob& job, int index) {
  Worker shifted = worker;
  shifted.first_id = job.first_id(job.rank);
  CpuShardTeam team(shifted);
  if (job.phase != ShardPhase::finish) team.look_ahead(job.step.logits.dtype, job.width());
  if (job.phase == ShardPhase::offer) team.start_entry(job.step, index);
  run_entry(team, job, index);
}

}  // namespace samedraw::SAMEDRAW_ISA
