// The pipeline for one instruction set. Every function that this file emits is in that set's
// namespace, or is a template over a type that is.
#include "sampling/cpu/kernels.h"

#include "sampling/cpu/gradient_team.h"
#include "sampling/cpu/team.h"
#include "sampling/rules/pipeline.h"

namespace samedraw::SAMEDRAW_ISA {
namespace {

template <class Job>
void run(const Worker& worker, const Job& job, int index) {
  CpuTeam team(worker);
  if constexpr (std::is_same_v<Job, StepJob>) team.start_entry(job, index);
  run_entry(team, job, index);
}

void run_gradient(const Worker& /*worker*/, const GradientJob& job, int index) {
  GradientTeam team;
  write_gradient(team, job, job.logits.dtype, index, {0, job.columns});
}

}  // namespace

void run_shard(const Worker& worker, const ShardJob& job, int index);

extern const Kernels kKernels;
const Kernels kKernels = {run<StepJob>, run<ScoreJob>,  run<ScoreMergeJob>, run_gradient,
                          run_shard,    run<AppendJob>, run<TruncateJob>,   run<DraftJob>};

}  // namespace samedraw::SAMEDRAW_ISA
