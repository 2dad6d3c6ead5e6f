// The results of a request that one rank has sampled, on their way to all. A row's part of the
// message is its `Choice`, and then its cells of each array of the table in turn.
#pragma once

#include "sampling/shards/shard_row.h"

namespace samedraw {

// Calls visit(column, the row's cells in `table`, those in the message, their number).
template <class F>
SAMEDRAW_TEAM void for_each_result(const Table& table, const Place& place,
                                   const ReportOptions& report, int vocab_size, std::byte* part,
                                   F visit) {
  if (table.ids == nullptr) return;
  const Place next = place.after(1, report, vocab_size, table.columns);
  part += sizeof(Choice);
  for_each_column<Table>([&](auto column) {
    const std::int64_t first = column.start(place, table.columns);
    const auto count = static_cast<int>(column.start(next, table.columns) - first);
    if (count == 0 || table.*column.array == nullptr) return;
    visit(column, table.*column.array + first, reinterpret_cast<decltype(column.blank)*>(part),
          count);
    part += count * sizeof column.blank;
  });
}

template <class Team>
SAMEDRAW_TEAM void pass_drafts_on(Team& team, const ShardJob& job, int index) {
  std::int32_t* drafts = job.own_drafts + std::int64_t{job.entries[index].own_index} *
                                              (job.own_outcomes.max_tokens - 1);
  const Entry& entry = job.step.entries[index];
  team.for_each(entry.num_drafts, [&](int i) { drafts[i] = job.step.drafts_of(entry, index)[i]; });
}

// Every rank sends this, and every rank compares them all, so that all end the request alike.
template <class Team>
SAMEDRAW_TEAM void send_check(Team& team, const ShardRequest& request) {
  const ShardJob& job = request.job;
  const int start = job.step.slots.states[request.entry.slot].length;
  const std::uint64_t check = state_check(team, request, start);
  team.once(
      [&] { *reinterpret_cast<std::uint64_t*>(job.second.sent + request.shard.check_at) = check; });
}

template <class Team>
SAMEDRAW_TEAM bool checks_agree(Team& team, const ShardJob& job, int index) {
  const auto check_of = [&](int rank) {
    return *reinterpret_cast<const std::uint64_t*>(job.second.from(rank) +
                                                   job.entries[index].check_at);
  };
  return 0 == team.max_of_few(job.ranks, 0, [&](int rank) {
    return static_cast<int>(check_of(rank) != check_of(0));
  });
}

template <class Team>
SAMEDRAW_TEAM void send_results(Team& team, const ShardJob& job, int index, const Slot& slot) {
  const ShardEntry& entry = job.entries[index];
  const Outcomes& outcomes = job.own_outcomes;
  const int own = entry.own_index;
  const int vocab_size = job.step.slots.vocab_size;
  SAMEDRAW_NO_UNROLL
  for (int row = 0; row <= job.step.entries[index].num_drafts; ++row) {
    std::byte* part = job.second.sent + entry.second_at + row * entry.result_bytes;
    team.once([&] {
      const bool sampled = row < outcomes.num_sampled[own];
      *reinterpret_cast<Choice*>(part) = {
          sampled ? outcomes.token_ids[std::int64_t{own} * outcomes.max_tokens + row] : -1,
          row == 0 ? outcomes.num_nans[own] : 0, sampled ? Fault::none : outcomes.fault[own]};
    });
    for_each_result(job.own_table,
                    entry.own_place.after(row, slot.report, vocab_size, job.own_table.columns),
                    slot.report, vocab_size, part,
                    [&](auto /*column*/, const auto* cells, auto* sent, int count) {
                      team.for_each(count, [=](int i) { sent[i] = cells[i]; });
                    });
  }
}

template <class Team>
SAMEDRAW_TEAM Choice receive_result(Team& team, const ShardRow& at) {
  const ShardEntry& entry = at.shard;
  const int vocab_size = at.job.step.slots.vocab_size;
  const auto is_token = [=](int id) { return id >= 0 && id < vocab_size; };
  std::byte* part = at.job.second.from(entry.owner) + entry.second_at + at.row * entry.result_bytes;
  if (at.row == 0 && !checks_agree(team, at.job, at.index)) return {-1, 0, Fault::ranks_differ};
  const Choice choice = *reinterpret_cast<const Choice*>(part);
  bool valid = choice.num_nans >= 0 && (choice.fault != Fault::none || is_token(choice.token));
  for_each_result(at.job.step.table, at.place(), at.slot.report, vocab_size, part,
                  [&](auto column, auto* cells, const auto* sent, int count) {
                    const bool ids =
                        column.token_ids &&
                        !(column.cells == RowCells::kept &&
                          at.slot.report.is_kept_bitmap(at.job.step.table.num_kept[at.number()]));
                    const int strays = team.max(count, 0, [=](int i) {
                      cells[i] = sent[i];
                      return static_cast<int>(ids && !is_token(bits_as<int>(sent[i])));
                    });
                    valid = valid && strays == 0;
                  });
  // The owner counts all of an entry's NaNs in its first row.
  if (!valid || (at.row > 0 && choice.num_nans != 0)) return {-1, 0, Fault::ranks_differ};
  return choice;
}

}  // namespace samedraw
