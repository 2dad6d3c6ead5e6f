// Stand-ins for the `Distribution` that `report_token` reads, for a row that no rank holds.
#pragma once

#include "sampling/shards/joined_row.h"

namespace samedraw {

// A token's logit if it is among `keys` and in `band`, and otherwise -inf.
SAMEDRAW_INLINE float logit_among(const Key* keys, int size, const Band& band, int id) {
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < size; ++i) {
    if (id_of(keys[i]) == id && band.contains(keys[i])) return value_of(keys[i]);
  }
  return -kInfinity;
}

// What the filters kept of the `size` keys in the team's list.
template <class Team>
class ListedDistribution : public Distribution<Team> {
 public:
  SAMEDRAW_TEAM ListedDistribution(const Distribution<Team>& kept, int size)
      : Distribution<Team>(kept), size_(size) {}

  [[nodiscard]] SAMEDRAW_TEAM float logit(int id) const {
    return logit_among(this->team().scratch().list, size_, this->band(), id);
  }

 private:
  int size_;
};

// The reported distribution as all ranks' sums give it, once candidate `chosen` is drawn. It knows
// the logits of that token, of the named ones and of the top n.
template <class Team>
class SummedDistribution {
 public:
  SAMEDRAW_TEAM SummedDistribution(Team& team, const ShardRow& at, int chosen)
      : team_(team),
        at_(at),
        joined_(team, at),
        row_{nullptr, DType::float32, at.job.step.slots.vocab_size},
        band_(at.decision.reported_band),
        chosen_(chosen),
        num_top_(at.plan().top_n > 0 ? joined_.merge(at.plan().top_n, true) : 0) {
    for (int n = 0; n < DepthTerm::size; ++n)
      sums_[n] =
          team.sum_of_few(at.job.ranks, [&](int rank) { return sums_of(rank).head->reported[n]; });
  }

  [[nodiscard]] SAMEDRAW_TEAM Team& team() const { return team_; }
  [[nodiscard]] SAMEDRAW_TEAM const Row& row() const { return row_; }
  [[nodiscard]] SAMEDRAW_TEAM const Scale& scale() const { return at_.decision.reported_scale; }
  [[nodiscard]] SAMEDRAW_TEAM bool empty() const { return scale().top == -kInfinity; }

  [[nodiscard]] SAMEDRAW_TEAM float logit(int id) const {
    const auto if_kept = [&](float x) { return band_.contains(make_key(x, id)) ? x : -kInfinity; };
    const Decision& decision = at_.decision;
    if (id == id_of(decision.candidates[chosen_])) return if_kept(decision.logits[chosen_]);
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < at_.plan().named; ++i) {
      if (at_.slot.named_ids[i] != id) continue;
      const int rank = joined_.rank_of(id);
      return joined_.is_reported(rank) ? if_kept(joined_.of(rank).named[i]) : -kInfinity;
    }
    return logit_among(team_.scratch().spare, num_top_, band_, id);
  }

  // Only for the drawn token's logit.
  [[nodiscard]] SAMEDRAW_TEAM int count(float /*at_least*/) const {
    return static_cast<int>(team_.sum_of_few(
        at_.job.ranks, [&](int rank) { return sums_of(rank).candidates[chosen_].rank; }));
  }

  [[nodiscard]] SAMEDRAW_TEAM double mean_depth() const { return mean_depth_of(sums_); }
  [[nodiscard]] SAMEDRAW_TEAM Mass total() const { return sums_[0]; }

  SAMEDRAW_TEAM void drop_finite_if_any_infinite() {
    if (scale().infinite()) band_ = band_.at_least(kInfinity);
  }

  // Only for the request's top n.
  [[nodiscard]] SAMEDRAW_TEAM std::span<const Key> sorted(int /*count*/) const {
    const Key* keys = team_.scratch().spare;
    return {keys, team_.sum(num_top_, [&](int i) { return band_.contains(keys[i]); })};
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM ShardSums sums_of(int rank) const {
    return at_.sums_in(at_.job.second.from(rank));
  }

  Team& team_;
  const ShardRow& at_;
  JoinedRow<Team> joined_;
  Row row_;  // only its size
  Band band_;
  int chosen_;
  int num_top_;
  Sums<DepthTerm> sums_{};
};

}  // namespace samedraw
