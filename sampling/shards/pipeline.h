// What a team does for one entry of a `ShardJob`.
#pragma once

#include "sampling/rules/pipeline.h"
#include "sampling/shards/decide.h"
#include "sampling/shards/offer.h"
#include "sampling/shards/owned.h"

namespace samedraw {

// Whether every rank's latest message starts as this rank's does.
template <class Team>
SAMEDRAW_TEAM bool ranks_agree(Team& team, const ShardJob& job) {
  const Messages& latest = job.sends_second ? job.second : job.first;
  return 0 == team.max_of_few(job.ranks, 0, [&](int rank) {
    const auto& own = *reinterpret_cast<const MessageHead*>(latest.sent);
    const auto& other = *reinterpret_cast<const MessageHead*>(latest.from(rank));
    return static_cast<int>(own.calls != other.calls || own.arguments != other.arguments);
  });
}

template <class Team>
SAMEDRAW_TEAM Choice finish_shard_row(Team& team, const ShardRow& at) {
  if (at.row == 0 && !ranks_agree(team, at.job)) return {-1, 0, Fault::ranks_differ};
  return at.plan().method == ShardMethod::owner ? receive_result(team, at) : finish_row(team, at);
}

template <ShardPhase kPhase, class Team>
SAMEDRAW_TEAM Choice run_shard_row(Team& team, const ShardRow& at) {
  if constexpr (kPhase == ShardPhase::finish) return finish_shard_row(team, at);
  if constexpr (kPhase == ShardPhase::offer) write_offer(team, at);
  if constexpr (kPhase == ShardPhase::sum) Decider(team, at).run();
  return {};
}

// Clears some of an entry's rows in both messages. The second phase adds to what it finds there.
template <class Team>
SAMEDRAW_TEAM void clear_messages(Team& team, const ShardRequest& request, int first, int rows) {
  const ShardJob& job = request.job;
  const ShardEntry& shard = request.shard;
  const std::int64_t offer = shard.plan.offer_bytes();
  const std::int64_t sums = shard.plan.sums_bytes();
  clear_words(team, job.first.sent + shard.first_at + first * offer, rows * offer);
  if (sums > 0) clear_words(team, job.second.sent + shard.second_at + first * sums, rows * sums);
}

// The work for a job's first entry includes this.
template <ShardPhase kPhase, class Team>
SAMEDRAW_TEAM void write_message_head(Team& team, const ShardJob& job) {
  if (kPhase == ShardPhase::finish) return;
  std::byte* message = kPhase == ShardPhase::offer ? job.first.sent : job.second.sent;
  team.once([&] { reinterpret_cast<MessageHead*>(message)->arguments = job.arguments; });
}

// The rows of a request in turn. The first two phases take each draft as accepted, since only then
// is the next row used, and put the request back as it was. The last verifies the drafts as any
// step does. run_row(row, the request's state there) must do what `run_shard_row` does.
template <ShardPhase kPhase, class Team, class F>
SAMEDRAW_TEAM void run_rows_in_turn(Team& team, const ShardRequest& request, const SlotState& state,
                                    F run_row) {
  const ShardJob& job = request.job;
  if (kPhase != ShardPhase::finish && request.shard.plan.method == ShardMethod::owner) {
    if (kPhase == ShardPhase::sum) send_check(team, request);
    if (request.shard.owner != job.rank) return;
    return kPhase == ShardPhase::offer ? pass_drafts_on(team, job, request.index)
                                       : send_results(team, job, request.index, request.slot);
  }
  if (kPhase == ShardPhase::offer) clear_messages(team, request, 0, request.entry.num_drafts + 1);
  EntryStep rows(team, job.step, request.entry, request.index, Request(team, request.slot, state));
  SAMEDRAW_NO_UNROLL
  while (rows.wants_row()) rows.verify(run_row(rows.verified(), rows.state()));
  rows.commit();
}

template <ShardPhase kPhase, ShardTeam Team>
SAMEDRAW_TEAM void run_phase(Team& team, const ShardJob& job, int index) {
  const Slots& slots = job.step.slots;
  const Entry& entry = job.step.entries[index];
  if (index == 0) write_message_head<kPhase>(team, job);
  if (kPhase == ShardPhase::finish ? skip_if_no_rows(team, job.step, entry, index) : entry.slot < 0)
    return;
  const ShardRequest request{job, index, entry, job.entries[index], slots.slots[entry.slot]};
  run_rows_in_turn<kPhase>(
      team, request, slots.states[entry.slot], [&](int row, const SlotState& state) {
        Decision& decision = job.decisions[entry.place.row + row];
        return run_shard_row<kPhase>(team, {request, row, state, {}, {0, job.width()}, decision});
      });
}

template <ShardTeam Team>
SAMEDRAW_TEAM void run_entry(Team& team, const ShardJob& job, int index) {
  if (job.phase == ShardPhase::offer) return run_phase<ShardPhase::offer>(team, job, index);
  if (job.phase == ShardPhase::sum) return run_phase<ShardPhase::sum>(team, job, index);
  run_phase<ShardPhase::finish>(team, job, index);
}

}  // namespace samedraw
