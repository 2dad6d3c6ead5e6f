// Writes a token's logprobs, rank, entropy and kept set to a `Table`.
#pragma once

#include "sampling/jobs/columns.h"
#include "sampling/jobs/jobs.h"
#include "sampling/jobs/scratch.h"
#include "sampling/row/distribution.h"

namespace samedraw {

// x / T as it is reported.
SAMEDRAW_INLINE float tempered(float x, float temperature) {
  return x == -kInfinity ? x : saturate(static_cast<double>(x) / temperature);
}

SAMEDRAW_INLINE bool reports_logits(const ReportOptions& report) {
  return report.mode == LogprobsMode::raw_logits || report.mode == LogprobsMode::processed_logits;
}

// Turns a distribution's logits into the values that its mode reports.
struct ReportedValue {
  Scale scale;
  bool logits;
  double log_normaliser;

  SAMEDRAW_INLINE float operator()(float x) const {
    if (logits || x == -kInfinity) return tempered(x, scale.temperature);
    return saturate(scale.relative(x) - log_normaliser);
  }
};

template <class Team>
SAMEDRAW_TEAM_OUTLINE void blank_row(Team& team, ReportOptions report, int vocab_size, Table table,
                                     Place place, float own_value) {
  const Place next = place.after(1, report, vocab_size, table.columns);
  for_each_column<Table>([&](auto column) {
    const std::int64_t first = column.start(place, table.columns);
    const auto count = static_cast<int>(column.start(next, table.columns) - first);
    if (count == 0 || table.*column.array == nullptr) return;
    team.for_each(count, [cells = table.*column.array + first, blank = column.blank](int i) {
      cells[i] = blank;
    });
  });
  team.once([&] { table.values[place.row * table.columns] = own_value; });
}

// Fills every cell of a row that gives no token.
template <class Team>
SAMEDRAW_TEAM void report_nothing(Team& team, const ReportOptions& report, int vocab_size,
                                  const Table& table, const Place& place,
                                  float own_value = -kInfinity) {
  if (table.ids != nullptr) blank_row(team, report, vocab_size, table, place, own_value);
}

template <class Team>
SAMEDRAW_TEAM_OUTLINE void report_kept_set(Distribution<Team> kept, const ReportOptions& report,
                                           const Table& table, Place place) {
  Team& team = kept.team();
  if (report.max_kept == 0) return team.once([&] { table.num_kept[place.row] = 0; });
  std::int32_t* cells = table.kept_ids + place.kept;
  const auto write_bitmap = [&] {
    team.for_each(report.kept_cells(kept.row().size), [=](int i) { cells[i] = 0; });
    return team.write_bitmap(kept.row(), kept.band(), reinterpret_cast<std::uint32_t*>(cells));
  };
  // One pass over the row both counts a set and writes its bitmap.
  const bool has_bitmap = Team::kLongLists && report.kept_bitmaps && !kept.is_listed();
  const int count = has_bitmap ? write_bitmap() : kept.count();
  team.once([&] { table.num_kept[place.row] = count; });
  if (Team::kLongLists && report.is_kept_bitmap(count)) {
    if (count > report.max_kept) kept.keep_first(report.max_kept);
    if (count > report.max_kept || !has_bitmap) write_bitmap();
    return;
  }
  const std::span<const Key> keys =
      kept.sorted(lesser(count, report.max_kept), count <= report.max_kept);
  team.for_each(report.kept_cells(kept.row().size),
                [=](int i) { cells[i] = i < std::ssize(keys) ? id_of(keys[i]) : 0; });
}

template <class Tokens>
SAMEDRAW_TEAM std::span<const Key> top_keys(const Tokens& reported, int top_n) {
  return top_n > 0 && !reported.empty() ? reported.sorted(top_n) : std::span<const Key>{};
}

// `keys` are the `top_keys`. Columns past the request's own n hold id 0 and -inf.
template <template <class> class Tokens, class Team, class Value>
SAMEDRAW_TEAM void report_top(const Tokens<Team>& reported, std::span<const Key> keys,
                              const Value& value, int top_n, int columns, std::int32_t* ids,
                              float* values) {
  Team& team = reported.team();
  const auto found = static_cast<int>(keys.size());
  team.for_each(columns, [&](int i) {
    ids[i] = i < found ? id_of(keys[i]) : 0;
    values[i] = i < found ? value(value_of(keys[i])) : -kInfinity;
  });
  if (found == top_n || team.gave_up()) return;
  // Too few tokens are finite, so the lowest ids at -inf fill the rest. The first n ids hold enough
  // of them.
  if (Team::kLongLists && top_n > kShortList) {
    Key* rest = team.scratch().long_list;
    team.sort(rest, team.compact(top_n, rest, [&](int id) {
      return reported.logit(id) == -kInfinity ? make_key(-kInfinity, id) : 0;
    }));
    return team.for_each(top_n - found, [&](int i) { ids[found + i] = id_of(rest[i]); });
  }
  team.once([&] {
    for (int id = 0, column = found; column < top_n; ++id) {
      if (reported.logit(id) == -kInfinity) ids[column++] = id;
    }
  });
}

template <template <class> class Tokens, class Team>
SAMEDRAW_TEAM void report_vocab(const Tokens<Team>& reported, const ReportedValue& value,
                                std::int32_t* ids, float* values) {
  Team& team = reported.team();
  const int size = reported.row().size;
  Key* keys = team.scratch().long_list;
  SAMEDRAW_CHECK(keys != nullptr, "a long list has its scratch memory");
  team.for_each(size, [&](int id) { keys[id] = make_key(reported.logit(id), id); });
  team.sort(keys, size);
  team.for_each(size, [&](int i) {
    ids[i] = id_of(keys[i]);
    values[i] = value(value_of(keys[i]));
  });
}

// Returns the rank of a token with this `logit` if the top n show it, and otherwise 0.
template <template <class> class Tokens, class Team>
SAMEDRAW_TEAM_OUTLINE int report_others(Tokens<Team> reported, ReportedValue value, float logit,
                                        const ReportOptions& report, const std::int32_t* named_ids,
                                        const Table& table, Place place) {
  if (report.num_named > 0) {
    reported.team().for_each(report.num_named, [&](int i) {
      table.named_ids[place.named + i] = named_ids[i];
      table.named_values[place.named + i] =
          named_ids[i] < 0 ? -kInfinity : value(reported.logit(named_ids[i]));
    });
  }
  int rank = 0;
  if (const TopCells top(table, place, report); top.count > 0) {
    const std::span<const Key> keys = top_keys(reported, report.top_n);
    if (!keys.empty() && value_of(keys.back()) < logit) {
      rank = reported.team().max_of_few(static_cast<int>(keys.size()), 0, [&](int i) {
        return value_of(keys[i]) >= logit ? i + 1 : 0;
      });
    }
    report_top(reported, keys, value, report.top_n, top.count, top.ids, top.values);
  }
  if (Team::kLongLists && report.has_flat_top(table.columns)) {
    reported.team().for_each(table.columns - 1, [&, first = place.row * table.columns + 1](int i) {
      table.ids[first + i] = 0;
      table.values[first + i] = -kInfinity;
    });
  }
  if (Team::kLongLists && report.whole_vocab) {
    report_vocab(reported, value, table.vocab_ids + place.vocab, table.vocab_values + place.vocab);
  }
  return rank;
}

SAMEDRAW_INLINE void write_token(const Table& table, const Place& place, int token, float value,
                                 int rank, double entropy) {
  table.ids[place.row * table.columns] = token;
  table.values[place.row * table.columns] = value;
  table.ranks[place.row] = rank;
  if (table.entropy != nullptr) table.entropy[place.row] = static_cast<float>(entropy);
}

struct Totals {
  Mass mass;
  double mean_depth;
};

// `reported` is the `Distribution` that `report.mode` names, or stands in for it. Returns its
// totals if `report` has entropy.
template <template <class> class Tokens, class Team>
SAMEDRAW_TEAM Totals report_token(Tokens<Team> reported, int token, const ReportOptions& report,
                                  const std::int32_t* named_ids, const Table& table,
                                  const Place& place) {
  const Tokens<Team> ranked = reported;
  const float ranked_logit = reported.logit(token);
  float logit = ranked_logit;
  const bool has_entropy = report.entropy && !reported.empty();
  const double depth =
      has_entropy ? reported.mean_depth() : 0;  // first, since it finds the total too
  if (Team::kInfiniteLogits && report.mode != LogprobsMode::raw_logits) {
    reported.drop_finite_if_any_infinite();
    logit = reported.logit(token);
  }
  const bool logits = reports_logits(report);
  const bool normalised = has_entropy || !(logits || reported.empty());
  const Mass mass = normalised ? reported.total() : 0;
  const double log_normaliser = normalised ? log_normaliser_of(mass) : 0;
  const ReportedValue value{reported.scale(), logits, log_normaliser};

  int rank = 0;
  if (report.num_named > 0 || table.columns > 1 || report.top_n > 0 || report.whole_vocab)
    rank = report_others(reported, value, logit, report, named_ids, table, place);
  if (rank == 0)
    rank = ranked_logit == -kInfinity ? reported.row().size : ranked.count(ranked_logit);
  reported.team().once([&] {
    write_token(table, place, token, value(logit), rank,
                has_entropy ? entropy_of(depth, log_normaliser) : 0);
  });
  return {mass, depth};
}

}  // namespace samedraw
