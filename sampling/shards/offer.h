// The first phase: all that the other ranks need to know of a shard before the row's top is known.
#pragma once

#include "sampling/shards/shard_row.h"

namespace samedraw {

// Scores are floats, relative to a top that is not known yet. A winner's is below 32, where
// rounding moves each by at most 2^-20, so only a token within this of another can overtake it.
inline constexpr float kNearTie = 0x1p-15F;

// Finds a shard's frontier, and leaves its keys in order in the team's list. Returns how many there
// are, or `room` + 1 if they do not fit.
//
// It starts from the first token. A draw over the gap that follows a token of the frontier finds
// another, if any there scores as much as all that are ahead of it. With no filter only the winner
// matters, so it must score as much as all that were found.
template <class Team>
SAMEDRAW_TEAM_OUTLINE int find_frontier(Distribution<Team> kept, Noise noise, bool filtered,
                                        int room) {
  Team& team = kept.team();
  const Row& row = kept.row();
  const Draw draw{kept.scale(), noise};
  Key* found = team.scratch().list;
  Key* scores = team.scratch().spare;
  const int first = kept.first();
  team.once([&] {
    found[0] = row.key(first);
    scores[0] = draw.score(row.at(first), first, draw.noise.hash(team.first_id() + first));
  });
  int count = 1;
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < count;) {
    const Key best = team.max(filtered ? i + 1 : count, Key{0}, [=](int j) { return scores[j]; });
    const Key goal = last_key(value_of(best) - kNearTie);
    const Band gap = kept.band().within(i + 1 < count ? found[i + 1] + 1 : 0, found[i] - 1);
    const Key winner = gap.empty() ? goal : team.draw(row, gap, draw, goal);
    if (winner == goal) {
      ++i;
      continue;
    }
    if (count == room) return room + 1;
    team.once([&] {
      SAMEDRAW_NO_UNROLL
      for (int j = count; j > i + 1; --j) {
        found[j] = found[j - 1];
        scores[j] = scores[j - 1];
      }
      found[i + 1] = row.key(id_of(winner));
      scores[i + 1] = winner;
    });
    ++count;
  }
  return count;
}

// A row's first `count` keys in order, or all if there are fewer.
template <class Team>
SAMEDRAW_TEAM_OUTLINE std::span<const Key> first_keys(Team& team, const Row& row, int count) {
  const Distribution all(team, row);
  if (all.empty()) return {};
  if (count > 1) return all.sorted(count);
  const int first = all.first();
  team.once([&] { team.scratch().spare[0] = row.key(first); });
  return {team.scratch().spare, 1};
}

// The keys that `ShardMethod` describes. Only a frontier may be longer than the plan's room.
template <class Team>
SAMEDRAW_TEAM std::span<const Key> candidate_keys(Team& team, const ShardRow& at) {
  const Row& edited = team.work().edited;
  const ShardPlan& plan = at.plan();
  if (plan.method == ShardMethod::listed) return first_keys(team, edited, plan.keys);
  if (plan.method == ShardMethod::greedy || at.forced() >= 0) return first_keys(team, edited, 1);
  const Distribution all(team, edited);
  if (all.empty()) return {};
  // The row's top is at least the shard's, so these thresholds drop nothing that the row's keep.
  const Distribution<Team> kept = Thresholds(at, all).kept;
  const bool filtered = at.slot.filters.count > 1;
  int count = 0;
  if constexpr (Team::kSelects) {
    count = find_frontier(kept, at.noise(), filtered, plan.keys);
  } else {
    count = team.list_frontier(kept, at.noise(), filtered);
  }
  return {team.scratch().list, static_cast<std::size_t>(count)};
}

template <class Team>
SAMEDRAW_TEAM bool has_only_stop_ids(Team& team, const ShardRow& at) {
  if (!applies(Stage::min_tokens, {at.slot, at.state, {}, nullptr})) return false;
  const IdSpan ids = at.slot.stopping.ids;
  return 0 != team.max(size_of(ids), 0, [&](int i) {
    return static_cast<int>(logit_of(team, team.work().edited, ids[i]) > -kInfinity);
  });
}

template <class Team>
SAMEDRAW_TEAM void write_offer(Team& team, const ShardRow& at) {
  const ShardPlan& plan = at.plan();
  const ShardOffer out = at.offer_in(at.job.first.sent);
  const StepJob& step = at.job.step;
  const std::uint32_t check = state_check(team, at, at.start(), step.grammar.row(at.number()));
  OfferHead head{check, 0, -kInfinity, -kInfinity, 0, 0};
  if (at.columns.count > 0) {
    open_shard(team, at, true, true);
    const RowWork& work = team.work();
    const Row& reported = plan.reports_raw ? work.raw : work.edited;
    const auto in_vocab = [first = team.first_id()](Key key) { return key - first; };

    std::span<const Key> keys = candidate_keys(team, at);
    head.frontier_full = std::ssize(keys) > plan.keys ? 1 : 0;
    team.for_each(lesser(static_cast<int>(keys.size()), plan.keys), [&](int i) {
      out.keys[i] = in_vocab(keys[i]);
      if (plan.reports_raw) out.raw_logits[i] = work.raw.at(id_of(keys[i]));
    });
    const bool listed_too = plan.method == ShardMethod::listed && plan.keys >= plan.top_n &&
                            reported.tile_max == work.edited.tile_max;
    if (plan.top_n > 0) {
      if (!listed_too) keys = first_keys(team, reported, plan.top_n);
      team.for_each(lesser(static_cast<int>(keys.size()), plan.top_n),
                    [&](int i) { out.top[i] = in_vocab(keys[i]); });
    }
    if (plan.named > 0) {
      team.for_each(plan.named,
                    [&](int i) { out.named[i] = logit_of(team, reported, at.slot.named_ids[i]); });
    }
    head.num_nans = work.summary.num_nans;
    head.raw_top = team.highest(work.raw.tile_max, work.raw.tiles());
    if (at.forced() >= 0) head.forced_logit = logit_of(team, reported, at.forced());
    head.only_stop_ids = has_only_stop_ids(team, at) ? 1 : 0;
  }
  team.once([&] { *out.head = head; });
}

}  // namespace samedraw
