// A whole row, as far as all ranks' offers tell. Nothing in them is trusted as an index.
#pragma once

#include "sampling/shards/shard_row.h"

namespace samedraw {

template <class Team>
class JoinedRow {
 public:
  SAMEDRAW_TEAM JoinedRow(Team& team, const ShardRow& at)
      : team_(team),
        at_(at),
        plan_(at.plan()),
        parts_{nullptr, at.job.first.received + at.offer_offset(), at.job.first.starts},
        bans_stop_ids_(
            at.slot.has(Stage::min_tokens) && 0 != team.max_of_few(at.job.ranks, 0, [&](int rank) {
              const ShardOffer offer = of(rank);
              return static_cast<int>((offer.keys[0] != 0) & (offer.head->only_stop_ids == 0));
            })) {}

  [[nodiscard]] SAMEDRAW_TEAM ShardOffer of(int rank) const { return {parts_.from(rank), plan_}; }
  [[nodiscard]] SAMEDRAW_TEAM int rank_of(int id) const { return id / at_.job.columns; }

  // Whether a shard's edited tokens are in the row. `min_tokens` spares a shard's stop ids if they
  // are all that it has, but the row's only if they are all that any shard has.
  [[nodiscard]] SAMEDRAW_TEAM bool is_live(int rank) const {
    return !bans_stop_ids_ || of(rank).head->only_stop_ids == 0;
  }
  [[nodiscard]] SAMEDRAW_TEAM bool is_reported(int rank) const {
    return plan_.reports_raw || is_live(rank);
  }

  // `key` if it is that of a token in the rank's shard, and otherwise 0.
  [[nodiscard]] SAMEDRAW_TEAM Key checked(int rank, Key key) const {
    const int id = id_of(key);
    const bool inside = id >= at_.job.first_id(rank) && id < at_.job.first_id(rank + 1);
    return inside && Band::everything().contains(key) ? key : 0;
  }
  [[nodiscard]] SAMEDRAW_TEAM Key key(int rank, int i) const {
    const Key sent = of(rank).keys[i];
    return sent != 0 && is_live(rank) ? checked(rank, sent) : 0;
  }

  // The place of a token among its shard's keys, which must have it.
  [[nodiscard]] SAMEDRAW_TEAM int place_of(int id) const {
    return team_.max_of_few(plan_.keys, 0, [=, keys = of(rank_of(id)).keys](int i) {
      return id_of(keys[i]) == id ? i : 0;
    });
  }

  // Merges the shards' first `count` keys, or with `top` those of the reported distribution, and
  // leaves the row's first `count` in order in the team's spare list. Returns how many there are.
  [[nodiscard]] SAMEDRAW_TEAM int merge(int count, bool top) const {
    const int ranks = at_.job.ranks;
    const auto key_at = [&](int rank, int i) {
      if (!top) return key(rank, i);
      return is_reported(rank) ? checked(rank, of(rank).top[i]) : 0;
    };
    // At least `count` keys reach either of these bounds, so lower ones need no sorting.
    const int share = divide_up(count, ranks);
    const Key bound = greater(
        ~team_.max_of_few(ranks, Key{0}, [&](int rank) { return ~key_at(rank, share - 1); }),
        team_.max_of_few(ranks, Key{0}, [&](int rank) { return key_at(rank, count - 1); }));
    Key* keys = team_.scratch().spare;
    int size = 0;
    SAMEDRAW_NO_UNROLL
    for (int rank = 0; rank < ranks; ++rank) {
      if (top ? !is_reported(rank) : !is_live(rank)) continue;
      size +=
          team_.compact(count, keys + size, [&, from = top ? of(rank).top : of(rank).keys](int i) {
            return from[i] >= bound ? checked(rank, from[i]) : 0;
          });
      if (size + count <= Team::kListSize) continue;
      team_.sort(keys, size);
      size = count;
    }
    team_.sort(keys, size);
    return lesser(size, count);
  }

 private:
  Team& team_;
  const ShardRow& at_;
  ShardPlan plan_;
  Messages parts_;  // the row's, of the first messages
  bool bans_stop_ids_;
};

}  // namespace samedraw
