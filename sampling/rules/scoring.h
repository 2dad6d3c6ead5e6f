// Scores a given token in a row: from the whole row, or from shards of its vocabulary.
#pragma once

#include "samedraw/limits.h"
#include "sampling/rules/choose.h"

namespace samedraw {

// As when sampling, a greedy temperature stands for 1.
SAMEDRAW_INLINE float scoring_temperature(double given) {
  return given < kLeastTemperature ? 1 : static_cast<float>(given);
}

SAMEDRAW_INLINE bool is_temperature(double given) {
  return given >= 0 && static_cast<float>(given) < kInfinity;
}

// What the caller gave for one row.
struct Given {
  int token;
  float temperature;
  bool valid = true;  // false for bad input or a NaN logit, whose results and gradient are NaN
  bool has_set = false;

  [[nodiscard]] SAMEDRAW_INLINE bool scored() const { return valid && token >= 0; }
};

// Whether each id is a token or -1.
template <class Team>
SAMEDRAW_TEAM bool are_padded_ids(Team& team, const std::int32_t* ids, int count, int vocab_size) {
  return count == 0 ||
         team.sum(count, [=](int i) { return ids[i] < -1 || ids[i] >= vocab_size; }) == 0;
}

template <class Team>
SAMEDRAW_TEAM Given given_for(Team& team, const ScoreJob& job, int index) {
  const int token = job.token_ids[index];
  const double temperature = job.temperatures == nullptr ? 1 : job.temperatures[index];
  Given given{token, scoring_temperature(temperature)};
  if (token == kIgnoredToken) return given;
  const int size = job.whole_vocab_size;
  if (job.unchecked) {
    given.valid = token >= 0 && token < size && is_temperature(temperature) &&
                  are_padded_ids(team, job.named.of(index), job.report.num_named, size);
  }
  if (Team::kPartialScores && job.kept.given()) {
    const IdSpan kept = job.kept.of(index);
    given.has_set = team.sum(size_of(kept), [=](int i) { return kept[i] >= 0; }) > 0;
    if (job.unchecked) {
      given.valid = given.valid && job.kept.is_inside(index) &&
                    are_padded_ids(team, kept.data(), size_of(kept), size);
    }
  }
  return given;
}

// Whether the row's entropy comes from another softmax than its logprobs do.
SAMEDRAW_INLINE bool has_two_softmaxes(const ScoreJob& job, const Given& given) {
  return given.has_set && job.vocabulary_entropy;
}

// Writes a row's named ids, with value(i) for each that is not padding.
template <class Team, class Value>
SAMEDRAW_TEAM void write_named(Team& team, const ScoreJob& job, int index, Value value) {
  if (job.report.num_named == 0) return;
  const std::int64_t first = job.place.named + std::int64_t{index} * job.report.num_named;
  team.for_each(job.report.num_named, [&, ids = job.named.of(index)](int i) {
    job.table.named_values[first + i] = ids[i] < 0 ? job.named.padding_value : value(i);
    job.table.named_ids[first + i] = ids[i];
  });
}

// For an ignored token, whose values are 0, or an invalid row, whose values are NaN.
template <class Team>
SAMEDRAW_TEAM void report_unscored(Team& team, const ScoreJob& job, int index, Given given) {
  const Table& table = job.table;
  const Place place = job.place.after(index, job.report, job.vocab_size);
  const float value = given.valid ? 0 : __builtin_nanf("");
  report_nothing(team, job.report, job.vocab_size, table, place, value);
  write_named(team, job, index, [=](int /*i*/) { return value; });
  if (!given.valid) {
    team.for_each(table.columns,
                  [&](int i) { table.values[place.row * table.columns + i] = value; });
  }
  team.once([&] {
    if (given.token >= 0 && given.token < job.whole_vocab_size)
      table.ids[place.row * table.columns] = given.token;
    if (table.entropy != nullptr) table.entropy[place.row] = value;
    if (job.saved.rows != nullptr) job.saved.rows[index] = {.softmax = {.per_mass = value}};
    if (job.saved.sets != nullptr) job.saved.sets[index] = {};
  });
}

SAMEDRAW_INLINE SavedSoftmax saved_softmax(const Scale& scale, const Totals& totals) {
  if (scale.infinite() || scale.top == -kInfinity) return {};
  return {scale, static_cast<float>(1 / (static_cast<double>(totals.mass) * scale.temperature)),
          static_cast<float>(totals.mean_depth)};
}

// `totals` are those of a row with this scale, in which the token's value was just reported.
SAMEDRAW_INLINE void save_stats(const ScoreJob& job, int index, const Given& given,
                                const Scale& scale, const Totals& totals) {
  const bool kept = job.table.values[(job.place.row + index) * job.table.columns] > -kInfinity;
  job.saved.rows[index] = {saved_softmax(scale, totals), kept ? given.token : -1};
  if (job.saved.sets != nullptr) job.saved.sets[index] = {.has_set = given.has_set ? 1 : 0};
}

SAMEDRAW_INLINE Totals totals_of(const Sums<DepthTerm>& sums) {
  return {sums[0], sums[0] == 0 ? 0 : mean_depth_of(sums)};
}

// What `tokens` add to the sums of a row with this scale, whose top may be in another shard.
template <class Team>
SAMEDRAW_TEAM_OUTLINE Sums<DepthTerm> sums_under(Distribution<Team> tokens, Scale scale) {
  if (scale.infinite()) return {tokens.count(kInfinity) * scale.mass(kInfinity), 0};
  return tokens.sum(tokens.band().at_least(scale.floor), DepthTerm{scale});
}

// Puts the entropy of all of a row's tokens, which have this scale and these sums, in place of its
// kept set's.
SAMEDRAW_INLINE void report_vocabulary_entropy(const ScoreJob& job, int index, const Scale& scale,
                                               const Sums<DepthTerm>& sums) {
  const Totals totals = totals_of(sums);
  const double entropy =
      totals.mass == 0 ? 0 : entropy_of(totals.mean_depth, log_normaliser_of(totals.mass));
  job.table.entropy[job.place.row + index] = static_cast<float>(entropy);
  if (job.saved.sets != nullptr) job.saved.sets[index].vocabulary = saved_softmax(scale, totals);
}

// Reads the job's columns of a row into the team's `RowWork`, where `edited` has only the kept set.
// Returns false if a NaN makes the row invalid.
template <class Team>
SAMEDRAW_TEAM bool read_row(Team& team, const ScoreJob& job, int index, const Given& given) {
  RowWork& work = start_row(team, job.logits, index, job.vocab_size);
  if (work.summary.num_nans > 0 && !job.masks_nans) return false;
  if (Team::kPartialScores && given.has_set) {
    Overlay overlay(team, work.raw);
    overlay.keep_only(job.kept.of(index), job.first_id);
    const Row kept = overlay.finish();
    team.once([&] { work.edited = kept; });
  }
  return true;
}

// The top of a whole row, and its scored token's logit.
SAMEDRAW_INLINE ScoredTop merged_top(const ScoreJob& job, int index) {
  ScoredTop all = job.tops.at(index);
  SAMEDRAW_NO_UNROLL
  for (int shard = 1; shard < job.tops.shards; ++shard) {
    all.top = greater(all.top, job.tops.at(index, shard).top);
    all.logit = greater(all.logit, job.tops.at(index, shard).logit);
  }
  return all;
}

SAMEDRAW_INLINE Scale merged_vocabulary_scale(const ScoreJob& job, int index, float temperature) {
  float top = -kInfinity;
  SAMEDRAW_NO_UNROLL
  for (int shard = 0; shard < job.tops.shards; ++shard)
    top = greater(top, job.tops.at(index, shard).vocabulary_top());
  return Scale::of(top, temperature);
}

// Adds up sums_of(record) over the shards' records of a row.
template <class F>
SAMEDRAW_INLINE Sums<DepthTerm> merged_sums(const ScoreJob& job, int index, F sums_of) {
  Sums<DepthTerm> all{};
  SAMEDRAW_NO_UNROLL
  for (int shard = 0; shard < job.sums.shards; ++shard) {
    const Sums<DepthTerm> theirs = sums_of(job.sums.at(index, shard));
    all = {all[0] + theirs[0], all[1] + theirs[1]};
  }
  return all;
}

template <class Team>
SAMEDRAW_TEAM float logit_in_shard(const Distribution<Team>& shard, int first_id, int token) {
  const bool inside = token >= first_id && token - first_id < shard.row().size;
  return inside ? shard.logit(token - first_id) : -kInfinity;
}

template <class Team>
SAMEDRAW_TEAM void sum_shard(Team& team, const ScoreJob& job, int index, const Given& given) {
  ScoredSums& own = job.sums.at(index);
  if (has_two_softmaxes(job, given)) {
    const Sums<DepthTerm> sums = sums_under(Distribution(team, team.work().raw, given.temperature),
                                            merged_vocabulary_scale(job, index, given.temperature));
    team.once([&] { own.vocabulary_sums(job.report) = sums; });
  }
  Distribution shard(team, team.work().edited, given.temperature);
  const ScoredTop all = merged_top(job, index);
  const Scale scale = Scale::of(all.top, given.temperature);
  const int size = job.vocab_size;
  const int rank = all.logit == -kInfinity ? 0 : shard.count(all.logit);
  const Sums<DepthTerm> sums = sums_under(shard, scale);
  if (scale.infinite() && job.report.mode != LogprobsMode::raw_logits) shard.drop_finite();
  team.once([&] { own = {sums, rank, job.first_id, size, 0}; });
  const int top_n = job.report.top_n;
  team.for_each(job.report.num_named, [&](int i) {
    own.named_logits(top_n)[i] = logit_in_shard(shard, job.first_id, job.named.of(index)[i]);
  });
  if (top_n == 0) return;
  report_top(
      shard, top_keys(shard, lesser(top_n, size)), [](float x) { return x; }, lesser(top_n, size),
      top_n, own.top_ids(), own.top_logits(top_n));
}

template <class Team>
SAMEDRAW_TEAM_OUTLINE void score_shard(Team& team, const ScoreJob& job, int index, Given given) {
  if (given.scored()) given.valid = read_row(team, job, index, given);
  if (job.pass == ScorePass::shard_sums) {
    if (given.scored()) sum_shard(team, job, index, given);
    return;
  }
  // No other shard's token equals that of an invalid row, so the merge finds it invalid on all.
  ScoredTop own{-kInfinity, -kInfinity, given.valid ? given.token : INT32_MIN, given.temperature};
  if (given.scored()) {
    const Distribution shard(team, team.work().edited, given.temperature);
    own.top = shard.scale().top;
    own.logit = logit_in_shard(shard, job.first_id, given.token);
  }
  team.once([&] { job.tops.at(index) = own; });
  if (given.scored() && has_two_softmaxes(job, given)) {
    const float top = Distribution(team, team.work().raw).scale().top;
    team.once([&] { job.tops.at(index).vocabulary_top() = top; });
  }
}

template <SamplingTeam Team>
SAMEDRAW_TEAM void run_entry(Team& team, const ScoreJob& job, int index) {
  Given given = given_for(team, job, index);
  if constexpr (Team::kPartialScores) {
    if (job.pass != ScorePass::whole_rows) {
      if (team.join()) score_shard(team, job, index, given);
      return;
    }
  }
  if (given.scored()) given.valid = read_row(team, job, index, given);
  if (!given.scored()) {
    if (team.join()) report_unscored(team, job, index, given);
    return;
  }
  const RowWork& work = team.work();
  const bool two_softmaxes = Team::kPartialScores && has_two_softmaxes(job, given);
  team.share_total(work.edited, given.temperature, job.report.entropy);
  if (two_softmaxes) team.share_total(work.raw, given.temperature, true);
  if (!team.join()) return;
  const Distribution reported(team, work.edited, given.temperature);
  const Place place = job.place.after(index, job.report, job.vocab_size);
  const Totals totals =
      report_token(reported, given.token, job.report, job.named.of(index), job.table, place);
  // `report_token` gave padding -inf.
  write_named(team, job, index, [&](int i) { return job.table.named_values[place.named + i]; });
  if (job.saved.rows != nullptr)
    team.once([&] { save_stats(job, index, given, reported.scale(), totals); });
  if constexpr (Team::kPartialScores) {
    if (!two_softmaxes) return;
    const Distribution all(team, work.raw, given.temperature);
    const Sums<DepthTerm> sums = sums_under(all, all.scale());
    team.once([&] { report_vocabulary_entropy(job, index, all.scale(), sums); });
  }
}

// A merge of sorted lists by counting: each key's column is the number of keys ahead of it.
template <class Team>
SAMEDRAW_TEAM void merge_top(Team& team, const ScoreJob& job, int index, const ReportedValue& value,
                             const TopCells& cells) {
  const int top_n = job.report.top_n;
  const auto key_at = [=](ScoredSums& shard, int i) {
    return make_key(shard.top_logits(top_n)[i], shard.first_id + shard.top_ids()[i]);
  };
  const auto count_ahead = [=](ScoredSums& shard, Key key) {
    int low = 0;
    for (int high = lesser(top_n, shard.size); low < high;) {
      const int middle = (low + high) / 2;
      key_at(shard, middle) > key ? low = middle + 1 : high = middle;
    }
    return low;
  };
  for (int from = 0; from < job.sums.shards; ++from) {
    ScoredSums& shard = job.sums.at(index, from);
    team.for_each(lesser(top_n, shard.size), [&](int i) {
      const Key key = key_at(shard, i);
      int column = 0;
      SAMEDRAW_NO_UNROLL
      for (int other = 0; other < job.sums.shards; ++other)
        column += count_ahead(job.sums.at(index, other), key);
      if (column >= top_n) return;
      cells.ids[column] = id_of(key);
      cells.values[column] = value(value_of(key));
    });
  }
}

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const ScoreMergeJob& merge, int index) {
  const ScoreJob& job = merge.score;
  Given given = given_for(team, job, index);
  SAMEDRAW_NO_UNROLL
  for (int shard = 0; shard < job.tops.shards; ++shard) {
    const ScoredTop& theirs = job.tops.at(index, shard);
    given.valid = given.valid && theirs.token == given.token &&
                  (given.token < 0 || theirs.temperature == given.temperature);
  }
  if (!given.scored()) return report_unscored(team, job, index, given);

  const ScoredTop all = merged_top(job, index);
  const Scale scale = Scale::of(all.top, given.temperature);
  const Totals totals =
      totals_of(merged_sums(job, index, [](ScoredSums& shard) { return shard.sums; }));
  int rank = all.logit == -kInfinity ? job.whole_vocab_size : 0;
  SAMEDRAW_NO_UNROLL
  for (int shard = 0; shard < job.sums.shards; ++shard) rank += job.sums.at(index, shard).rank;
  const bool logits = job.report.mode == LogprobsMode::raw_logits;
  const ReportedValue value{scale, logits, totals.mass == 0 ? 0 : log_normaliser_of(totals.mass)};
  const bool dropped = scale.infinite() && !logits && all.logit != kInfinity;
  const Table& table = job.table;
  const Place place = job.place.after(index, job.report, job.vocab_size);
  team.once([&] {
    write_token(table, place, given.token, value(dropped ? -kInfinity : all.logit), rank,
                entropy_of(totals.mean_depth, value.log_normaliser));
    if (job.saved.rows != nullptr) save_stats(job, index, given, scale, totals);
    if (!has_two_softmaxes(job, given)) return;
    const auto sums_of = [&](ScoredSums& shard) { return shard.vocabulary_sums(job.report); };
    report_vocabulary_entropy(job, index, merged_vocabulary_scale(job, index, given.temperature),
                              merged_sums(job, index, sums_of));
  });
  write_named(team, job, index, [&](int i) {
    float logit = -kInfinity;
    SAMEDRAW_NO_UNROLL
    for (int shard = 0; shard < job.sums.shards; ++shard)
      logit = greater(logit, job.sums.at(index, shard).named_logits(job.report.top_n)[i]);
    return value(logit);
  });
  if (job.report.top_n > 0) merge_top(team, job, index, value, TopCells(table, place, job.report));
}

}  // namespace samedraw
