// What a team does for one entry of a `ShardJob`.
#pragma once

#include "sampling/rules/pipeline.h"
#include "sampling/shards/decide.h"
#include "sampling/shards/owned.h"
#include "sampling/shards/summarize.h"

namespace samedraw {

// Whether every rank's latest message starts as this rank's does.
template <class Team>
SAMEDRAW_TEAM bool ranks_agree(Team& team, const ShardJob& job) {
  const Messages& latest = job.sends_second ? job.second : job.first;
  return 0 == team.max(job.ranks, 0, [&](int rank) {
    const auto& own = *reinterpret_cast<const MessageHead*>(latest.sent);
    const auto& other = *reinterpret_cast<const MessageHead*>(latest.from(rank));
    return static_cast<int>(own.calls != other.calls || own.arguments != other.arguments);
  });
}

template <class Team>
SAMEDRAW_TEAM Choice run_shard_row(Team& team, const ShardRow& at) {
  if (at.job.phase == ShardPhase::finish) {
    if (!ranks_agree(team, at.job)) return {-1, 0, Fault::ranks_differ};
    return at.plan().method == ShardMethod::owner ? receive_result(team, at) : finish_row(team, at);
  }
  at.job.phase == ShardPhase::summarize ? summarize_shard(team, at) : Decider(team, at).run();
  return {};
}

// The first two phases take each draft as accepted, since only then is the next row used, and put
// the request back as it was. The last verifies the drafts as any step does.
template <ShardTeam Team>
SAMEDRAW_TEAM void run_entry(Team& team, const ShardJob& job, int index) {
  const StepJob& step = job.step;
  const Entry& entry = step.entries[index];
  const ShardEntry& shard = job.entries[index];
  if (job.phase == ShardPhase::finish) {
    if (skip_if_no_rows(team, step, entry, index)) return;
  } else {
    const bool first = job.phase == ShardPhase::summarize;
    std::byte* message = first ? job.first.sent : job.second.sent;
    if (index == 0)
      team.once([&] { reinterpret_cast<MessageHead*>(message)->arguments = job.arguments; });
    if (entry.slot < 0) return;
    if (shard.plan.method == ShardMethod::owner) {
      if (!first) send_check(team, job, index);
      if (shard.owner != job.rank) return;
      return first ? pass_drafts_on(team, job, index)
                   : send_results(team, job, index, step.slots.slots[entry.slot]);
    }
    clear_words(
        team, message + (first ? shard.first_at : shard.second_at),
        (entry.num_drafts + 1) * (first ? shard.plan.summary_bytes() : shard.plan.sums_bytes()));
  }
  const Slot& slot = step.slots.slots[entry.slot];
  EntryStep rows(team, step, entry, index, Request(team, slot, step.slots.states[entry.slot]));
  SAMEDRAW_NO_UNROLL
  while (rows.wants_row())
    rows.verify(run_shard_row(team, {job, index, rows.verified(), slot, rows.state()}));
  rows.commit();
}

}  // namespace samedraw
