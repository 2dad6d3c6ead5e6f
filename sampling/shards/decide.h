// The second phase. From all ranks' offers each finds the same few tokens that may be drawn, and
// then sums over its own shard what will choose among them and give their logprobs.
#pragma once

#include "sampling/shards/reported.h"

namespace samedraw {

// The tokens of `row` that a distribution over the whole vocabulary has, which starts at `top`.
template <class Team>
SAMEDRAW_TEAM Distribution<Team> under_top(Team& team, const Row& row, float top,
                                           float temperature = 1, int listed = -1) {
  return {team, row, Scale::of(top, temperature), Band::everything().within(0, first_key(top)),
          listed};
}

template <class Team>
class Decider {
 public:
  SAMEDRAW_TEAM Decider(Team& team, const ShardRow& at)
      : team_(team), at_(at), plan_(at.plan()), joined_(team, at), decision_(at.decision) {}

  SAMEDRAW_TEAM void run() {
    const int ranks = at_.job.ranks;
    const Key first =
        team_.max_of_few(ranks, Key{0}, [&](int rank) { return joined_.key(rank, 0); });
    const Trouble trouble = worst_trouble();
    const auto nans_of = [&](int rank) { return static_cast<std::uint32_t>(head(rank).num_nans); };
    const std::uint64_t num_nans = trouble == Trouble::none ? 0 : team_.sum_of_few(ranks, nans_of);
    const Fault fault = fault_of(first, trouble, num_nans > 0);
    team_.once([&] {
      decision_.fault = fault;
      decision_.num_nans =
          static_cast<int>(lesser<std::uint64_t>(num_nans, at_.job.step.slots.vocab_size));
    });
    if (fault != Fault::none) return;
    // A watermark reads the request's state from the team's `RowWork`.
    if (has_sums() || at_.slot.watermark.width > 0)
      open_shard(team_, at_, false, plan_.cut || (plan_.reports_sums && !plan_.reports_raw));
    if (plan_.method == ShardMethod::listed) {
      decide_by_list();
    } else {
      decide_by_frontier(first);
    }
    const bool has_reported = at_.columns.count > 0 && joined_.is_reported(at_.job.rank);
    if (plan_.reports_sums && has_reported) sum_reported();
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM bool has_sums() const { return plan_.sums_bytes() > 0; }

  [[nodiscard]] SAMEDRAW_TEAM const OfferHead& head(int rank) const {
    return *joined_.of(rank).head;
  }

  [[nodiscard]] SAMEDRAW_TEAM float raw_top() const {
    return team_.max_of_few(at_.job.ranks, -kInfinity,
                            [&](int rank) { return clean(head(rank).raw_top); });
  }

  enum class Trouble : std::uint8_t { none, nans, frontier_full, ranks_differ };

  [[nodiscard]] SAMEDRAW_TEAM Trouble worst_trouble() const {
    const std::uint32_t own = head(at_.job.rank).state_check;
    return static_cast<Trouble>(team_.max_of_few(at_.job.ranks, 0, [&](int rank) {
      const OfferHead theirs = head(rank);
      Trouble trouble = theirs.num_nans != 0 ? Trouble::nans : Trouble::none;
      if (theirs.frontier_full != 0) trouble = Trouble::frontier_full;
      if (theirs.state_check != own) trouble = Trouble::ranks_differ;
      return static_cast<int>(trouble);
    }));
  }

  [[nodiscard]] SAMEDRAW_TEAM Fault fault_of(Key first, Trouble trouble, bool has_nan) const {
    if (trouble == Trouble::ranks_differ) return Fault::ranks_differ;
    const bool fails_on_nan = has_nan && at_.slot.fails_on_nan;
    if (first == 0 || fails_on_nan) return why_no_token(raw_top() == -kInfinity, fails_on_nan);
    return trouble == Trouble::frontier_full ? Fault::frontier_full : Fault::none;
  }

  // Returns the token's key in the edited row, unless the token is forced or there are no sums.
  SAMEDRAW_TEAM Key add_candidate(int id) {
    Key key = make_key(0, id);
    float logit = -kInfinity;
    if (has_sums()) {
      const int rank = joined_.rank_of(id);
      const ShardOffer offer = joined_.of(rank);
      if (at_.forced() < 0) {
        const int place = joined_.place_of(id);
        key = offer.keys[place];
        logit = plan_.reports_raw ? offer.raw_logits[place] : value_of(key);
      } else if (joined_.is_reported(rank)) {
        logit = offer.head->forced_logit;
      }
    }
    team_.once([&] {
      decision_.candidates[count_] = key;
      decision_.logits[count_] = clean(logit);
      decision_.count = count_ + 1;
    });
    ++count_;
    return key;
  }

  // `kept` is what the filters left, or for a request with a cut what its thresholds did.
  SAMEDRAW_TEAM void settle(const Distribution<Team>& kept, double top_p) {
    if (!has_sums()) return;
    const Row& row = kept.row();
    Distribution reported = kept;
    if (plan_.reports_raw) reported = under_top(team_, row, raw_top());
    if (at_.slot.report.mode == LogprobsMode::tempered_logprobs)
      reported = under_top(team_, row, top_, kept.scale().temperature);
    team_.once([&] {
      decision_.top_p = top_p;
      decision_.reported_scale = reported.scale();
      decision_.reported_band = reported.band();
    });
  }

  SAMEDRAW_TEAM void decide_by_list() {
    const int size = joined_.merge(plan_.keys, false);
    Key* list = team_.scratch().list;
    team_.for_each(size, [=, merged = team_.scratch().spare](int i) { list[i] = merged[i]; });
    if (size == 0) return team_.once([&] { decision_.fault = Fault::ranks_differ; });
    top_ = value_of(list[0]);
    const Row unread{nullptr, DType::float32, at_.job.step.slots.vocab_size};
    Distribution kept = under_top(team_, unread, top_, 1, size);
    const int token = draw_token(at_.slot, at_.state, Trace{}, kept);
    add_candidate(token);
    settle(kept, 1);

    if (at_.columns.first > 0) return;
    const ReportOptions& report = at_.slot.report;
    const Table& table = at_.job.step.table;
    if (report.max_kept > 0) report_kept_set(kept, report, table, at_.place());
    if (report.logprobs && !plan_.reports_sums)
      report_token(ListedDistribution(kept, size), token, report, at_.slot.named_ids, table,
                   at_.place());
  }

  SAMEDRAW_TEAM void decide_by_frontier(Key first) {
    top_ = value_of(first);
    const Thresholds thresholds(at_, under_top(team_, team_.work().edited, top_));
    settle(thresholds.kept, thresholds.top_p);
    if (at_.forced() >= 0 || plan_.method == ShardMethod::greedy) {
      add_candidate(at_.forced() >= 0 ? at_.forced() : id_of(first));
      return;
    }
    // The row's frontier, from its end: the winner, then the winner among those ahead of it, and so
    // on.
    const Draw draw{thresholds.kept.scale(), at_.noise()};
    Band band = thresholds.kept.band().within(0, first);
    SAMEDRAW_NO_UNROLL
    while (!band.empty() && (plan_.cut || count_ == 0)) {
      if (count_ == kFrontierRoom)
        return team_.once([&] { decision_.fault = Fault::frontier_full; });
      const Key winner =
          team_.max(at_.job.ranks * plan_.keys, Key{0}, [&, each = plan_.keys](int i) {
            const Key key = joined_.key(i / each, i % each);
            if (!band.contains(key)) return Key{0};
            return draw.score(value_of(key), id_of(key), draw.noise.hash(id_of(key)));
          });
      band = band.within(add_candidate(id_of(winner)) + 1, band.hi);
    }
    if (count_ > 1 && at_.columns.count > 0 && joined_.is_live(at_.job.rank)) sum_ahead(thresholds);
  }

  // For each candidate but the last, which is the row's first token.
  SAMEDRAW_TEAM void sum_ahead(const Thresholds<Team>& thresholds) {
    const ShardSums out = at_.sums_in(at_.job.second.sent);
    const Row& row = team_.work().edited;
    const Distribution<Team>& all = thresholds.before_top_p;
    const auto mass_from = [&](Key lo) {
      if (thresholds.top_p >= 1) return Mass{0};
      return total_of(Distribution(team_, row, all.scale(), all.band().within(lo, ~Key{0})));
    };
    const Mass total = mass_from(0);
    team_.once([&] { Team::add_to(out.head->before_top_p, total); });
    const bool keeps_ties = at_.slot.filters.keep_ties;
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < count_ - 1; ++i) {
      const Key key = decision_.candidates[i];
      const int own_id = lesser(greater(id_of(key) - team_.first_id(), 0), row.size);
      const Key ahead = make_key(value_of(key), own_id) + 1;
      const Mass mass = mass_from(ahead);
      const Band counted =
          thresholds.kept.band().within(keeps_ties ? first_key(value_of(key)) + 1 : ahead, ~Key{0});
      const int count =
          at_.slot.has(Stage::top_k) ? Distribution(team_, row, all.scale(), counted).count() : 0;
      team_.once([&] {
        Team::add_to(out.candidates[i].mass_ahead, mass);
        Team::add(out.candidates[i].count_ahead, count);
      });
    }
  }

  SAMEDRAW_TEAM void sum_reported() {
    if (decision_.fault != Fault::none) return;
    const ShardSums out = at_.sums_in(at_.job.second.sent);
    const ReportOptions& report = at_.slot.report;
    const RowWork& work = team_.work();
    const Scale scale = decision_.reported_scale;
    const Distribution reported(team_, plan_.reports_raw ? work.raw : work.edited, scale,
                                decision_.reported_band);
    Sums<DepthTerm> sums{};
    if (report.entropy && !scale.infinite()) {
      sums = reported.sum(reported.band().at_least(scale.floor), DepthTerm{scale});
    } else if (report.entropy || !reports_logits(report)) {
      sums[0] = total_of(reported);
    }
    team_.once([&] {
      for (int n = 0; n < DepthTerm::size; ++n) Team::add_to(out.head->reported[n], sums[n]);
    });
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < count_; ++i) {
      const float logit = decision_.logits[i];
      const int rank = logit == -kInfinity ? 0 : reported.count(logit);
      team_.once([&] { Team::add(out.candidates[i].rank, rank); });
    }
  }

  SAMEDRAW_TEAM_OUTLINE static Mass total_of(Distribution<Team> part) { return part.total(); }

  Team& team_;
  const ShardRow& at_;
  const ShardPlan& plan_;
  JoinedRow<Team> joined_;
  Decision& decision_;
  float top_ = 0;
  int count_ = 0;  // of the candidates
};

// The last phase: draws the first candidate that top-p and top-k keep, and reports it.
template <class Team>
SAMEDRAW_TEAM Choice finish_row(Team& team, const ShardRow& at) {
  const ShardJob& job = at.job;
  const Decision& decision = at.decision;
  if (decision.fault != Fault::none) return {-1, decision.num_nans, decision.fault};
  const auto summed = [&](auto part) {
    return team.sum_of_few(job.ranks,
                           [&](int rank) { return part(at.sums_in(job.second.from(rank))); });
  };
  int chosen = 0;
  SAMEDRAW_NO_UNROLL
  for (; chosen < decision.count - 1; ++chosen) {
    const Mass total = summed([](ShardSums sums) { return sums.head->before_top_p; });
    const Mass mass = summed([=](ShardSums sums) { return sums.candidates[chosen].mass_ahead; });
    const Mass count = summed([=](ShardSums sums) { return sums.candidates[chosen].count_ahead; });
    const bool in_top_p = decision.top_p >= 1 || mass < mass_for(decision.top_p, total);
    const bool in_top_k =
        !at.slot.has(Stage::top_k) || count < static_cast<Mass>(at.slot.filters.top_k);
    if (in_top_p && in_top_k) break;
  }
  const int token = id_of(decision.candidates[chosen]);
  const ReportOptions& report = at.slot.report;
  const Table& table = job.step.table;
  if (!report.logprobs) report_nothing(team, report, job.step.slots.vocab_size, table, at.place());
  if (report.max_kept == 0 && table.num_kept != nullptr)
    team.once([&] { table.num_kept[at.number()] = 0; });
  if (at.plan().reports_sums)
    report_token(SummedDistribution(team, at, chosen), token, report, at.slot.named_ids, table,
                 at.place());
  return {token, decision.num_nans};
}

}  // namespace samedraw
