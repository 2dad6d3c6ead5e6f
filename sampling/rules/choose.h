// From one row of logits to a token and its logprobs: edits, filters, the draw and the report.
#pragma once

#include "sampling/row/nucleus.h"
#include "sampling/rules/edits.h"
#include "sampling/rules/filters.h"
#include "sampling/rules/report.h"
#include "sampling/rules/watermark.h"

namespace samedraw {

// There is no token if the row failed or was only edited, or if this team does not finish it.
struct Choice {
  int token = -1;
  int num_nans = 0;
  Fault fault = Fault::none;
};

SAMEDRAW_INLINE Fault why_no_token(bool raw_row_is_empty, bool fails_on_nan) {
  if (raw_row_is_empty) return Fault::no_finite_logit;
  return fails_on_nan ? Fault::nan_logits : Fault::all_masked;
}

// Makes the edited row from the raw one.
template <class Team>
SAMEDRAW_TEAM_OUTLINE void edit_row(Team& team, const StepJob& job, const Slot& slot) {
  RowWork& work = team.work();
  Overlay overlay(team, work.raw, work.summary);
  const IdSpan drafts = Team::kParallelRows ? work.drafts : IdSpan{};
  apply_edits({slot, work.state, drafts, job.grammar.row(work.index)},
              Trace{job.trace, work.raw.size}, overlay);
  const Row edited = overlay.finish();
  team.once([&] { work.edited = edited; });
}

// Writes `row.at` of every token, for logits processors. A team may have a quicker way of its own.
template <class Team>
SAMEDRAW_TEAM void write_row(Team& team, const Row& row, float* dense) {
  if constexpr (requires { team.write_row(row, dense); }) {
    team.write_row(row, dense);
  } else {
    team.for_each(row.size, [&](int id) { dense[id] = row.at(id); });
  }
}

// Makes the edited row from the `dense` row that logits processors returned.
template <class Team>
SAMEDRAW_TEAM void replace_row(Team& team, const float* dense, const Trace& trace) {
  RowWork& work = team.work();
  Overlay overlay(team, work.raw);
  overlay.replace(dense);
  const Row edited = overlay.finish();
  team.once([&] { work.edited = edited; });
  trace.record_row(team, Stage::logits_processors, edited);
}

// The token that a request's watermark picks, or -1 if this row is not marked.
template <class Team>
SAMEDRAW_TEAM_OUTLINE int draw_marked(Distribution<Team> kept, const Slot& slot) {
  const RowWork& work = kept.team().work();
  const double most = slot.watermark.max_probability;
  if (most < 1 && -kept.log_normaliser() > log_of_share(most)) return -1;
  const MarkedRow row(kept.team(), slot, work.state.length - size_of(work.drafts), work.drafts);
  return row.is_marked() ? row.with_noise([&](const auto& noise) { return kept.draw(noise); }) : -1;
}

template <class Team>
SAMEDRAW_TEAM int draw_from(const Distribution<Team>& kept, const Slot& slot,
                            const SlotState& state) {
  if constexpr (Team::kWatermarks) {
    if (const int token = slot.watermark.width > 0 ? draw_marked(kept, slot) : -1; token >= 0)
      return token;
  }
  return kept.draw(Noise(slot.seed, position_of(slot, state)));
}

template <class Team>
SAMEDRAW_TEAM_OUTLINE int draw_in_nucleus(Distribution<Team> kept, const Slot& slot,
                                          const SlotState& state) {
  Nucleus nucleus(kept, filters_at(slot, state).value(Stage::top_p));
  SAMEDRAW_NO_UNROLL
  for (;;) {
    const int token = draw_from(kept, slot, state);
    if (kept.team().gave_up() || nucleus.accept(token)) return token;
  }
}

// Leaves in `kept` what the filters keep, except for a top-p that is applied `by_rejection`.
template <class Team>
SAMEDRAW_TEAM int draw_token(const Slot& slot, const SlotState& state, const Trace& trace,
                             Distribution<Team>& kept, bool by_rejection = false) {
  kept.drop_finite_if_any_infinite();
  by_rejection = by_rejection && !kept.scale().infinite();
  const Filters& filters = filters_at(slot, state);
  const int count = filters.count - static_cast<int>(by_rejection);
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    apply_filter(filters.order[i], filters, slot, state, kept);
    trace.record(kept.team(), filters.order[i],
                 [&](int id) { return tempered(kept.logit(id), kept.scale().temperature); });
  }
  const int output_length = state.length - slot.prompt_length;
  if (output_length < size_of(slot.forced_ids)) return slot.forced_ids[output_length];
  if (filters.greedy) return kept.first();
  return by_rejection ? draw_in_nucleus(kept, slot, state) : draw_from(kept, slot, state);
}

// `kept` is what the filters left of the edited row. Returns the token.
template <class Team>
SAMEDRAW_TEAM_OUTLINE int report_row(Distribution<Team> kept, int token, const Slot& slot,
                                     const Entry& entry, const Table& table) {
  Team& team = kept.team();
  const RowWork& work = team.work();
  const Place place =
      entry.place.after(work.index - entry.place.row, slot.report, work.raw.size, table.columns);
  if (!slot.report.logprobs) {
    report_nothing(team, slot.report, work.raw.size, table, place);
    return token;
  }
  if (table.num_kept != nullptr) report_kept_set(kept, slot.report, table, place);
  const LogprobsMode mode = slot.report.mode;
  if (mode != LogprobsMode::processed_logprobs && mode != LogprobsMode::processed_logits) {
    const bool edited = mode == LogprobsMode::tempered_logprobs;
    kept =
        Distribution(team, edited ? work.edited : work.raw, edited ? kept.scale().temperature : 1);
  }
  report_token(kept, token, slot.report, slot.named_ids, table, place);
  return token;
}

// Reads a row of logits for its tile maxima, and makes it the team's `RowWork`.
template <class Team>
SAMEDRAW_TEAM RowWork& start_row(Team& team, const Logits& logits, int index, int vocab_size,
                                 const SlotState& state = {}, IdSpan drafts = {}) {
  const Row raw{logits.row(index), logits.dtype, vocab_size};
  team.start_row({index, {}, raw, raw, state, drafts});
  return team.work();
}

// Samples row `row` of an entry, and changes nothing of its request. The drafts before that row
// must be in the history already, or else in `ahead`: see `Plan::independent_rows`.
template <class Team>
SAMEDRAW_TEAM Choice choose_token(Team& team, const StepJob& job, const Entry& entry, int row,
                                  const Slot& slot, SlotState state, IdSpan ahead = {}) {
  const int vocab_size = job.slots.vocab_size;
  SAMEDRAW_CHECK(ahead.empty() || entry.plan.independent_rows,
                 "only independent rows are sampled ahead of their drafts");
  const Plan plan = entry.plan;
  const bool edits = plan.edits || job.grammar.data != nullptr;
  state.length += size_of(ahead);
  const RowWork& work = start_row(team, job.logits, static_cast<int>(entry.place.row) + row,
                                  vocab_size, state, ahead);
  const auto no_token = [&](Fault fault) { return Choice{-1, work.summary.num_nans, fault}; };
  const Trace trace{job.trace, vocab_size};
  trace.record_row(team, Stage::raw, work.raw);

  const bool processed = Team::kDenseRows && entry.processed_row >= 0;
  float* dense =
      processed ? job.processed + (std::int64_t{entry.processed_row} + row) * vocab_size : nullptr;
  if (processed && job.mode != StepMode::edit) {
    if (job.processor_failed[entry.processed_row + row] != 0)
      return no_token(Fault::processor_failed);
    replace_row(team, dense, trace);
  } else if (edits) {
    edit_row(team, job, slot);
  }
  if (processed && job.mode == StepMode::edit) {
    write_row(team, work.edited, dense);
    return no_token(Fault::none);
  }
  if (plan.edited_total) {
    team.share_total(work.edited, plan.edited_temperature, plan.entropy);
    if (!team.join()) return {};
  }

  Distribution kept(team, work.edited);
  const bool fails_on_nan = work.summary.num_nans > 0 && slot.fails_on_nan;
  if (kept.empty() || fails_on_nan)
    return no_token(why_no_token(Distribution(team, work.raw).empty(), fails_on_nan));
  int token = draw_token(slot, work.state, trace, kept, plan.top_p_by_rejection && !job.trace);
  if (team.gave_up()) return {};
  SAMEDRAW_CHECK(token >= 0 && token < vocab_size, "a draw gives a token of the vocabulary");
  if (job.table.ids != nullptr) token = report_row(kept, token, slot, entry, job.table);
  return {token, work.summary.num_nans};
}

template <class Team>
SAMEDRAW_TEAM_OUTLINE Choice choose_token_outlined(Team& team, const StepJob& job,
                                                   const Entry& entry, int row, const Slot& slot,
                                                   SlotState state, IdSpan ahead = {}) {
  return choose_token(team, job, entry, row, slot, state, ahead);
}

}  // namespace samedraw
