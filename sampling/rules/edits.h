// The edits: bias, penalties and masks.
#pragma once

#include "sampling/rules/repeats.h"
#include "sampling/rules/trace.h"

namespace samedraw {

// What an edit reads besides the row.
struct EditInput {
  const Slot& slot;
  const SlotState& state;
  IdSpan drafts;                // see `RowWork`
  const std::int32_t* grammar;  // this row of the bitmask, or null
};

// Whether an edit applies to this row.
SAMEDRAW_INLINE bool applies(Stage edit, const EditInput& in) {
  const SlotState& state = in.state;
  if (edit == Stage::grammar) return in.grammar != nullptr;
  if (edit == Stage::thinking_token_budget)
    return state.thinking_since >= 0 &&
           (state.length - state.thinking_since >= in.slot.thinking.budget || state.looped_at > 0);
  if (edit == Stage::min_tokens)
    return state.length - in.slot.prompt_length < in.slot.stopping.min_tokens;
  return in.slot.has(edit);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::logit_bias>, const EditInput& in, Overlay<Team>& overlay) {
  const Slot& slot = in.slot;
  overlay.change_each(
      size_of(slot.bias_ids), [ids = slot.bias_ids.data()](int i) { return ids[i]; },
      [values = slot.bias_values](int i) { return values[i]; },
      [](int /*id*/, float x, float bias) { return x + bias; });
}

// For a token that is counted once or more. `repetition` is 1 if it has had that penalty already.
SAMEDRAW_INLINE float penalise(float x, int count, float repetition, const Penalties& by) {
  return with_repetition_penalty(x, repetition) - by.frequency * static_cast<float>(count) -
         by.presence;
}

SAMEDRAW_INLINE int occurrences(IdSpan ids, int id) {
  int count = 0;
  SAMEDRAW_NO_UNROLL
  for (const int other : ids) count += static_cast<int>(other == id);
  return count;
}

// Counted tokens are changed one by one. `drafts` count as output, though the history's counts do
// not have them yet. The prompt's other tokens get theirs from a bitmap, unless a bias has changed
// them.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::penalties>, const EditInput& in, Overlay<Team>& overlay) {
  Team& team = overlay.team();
  const Penalties by = in.slot.penalties;
  const IdSpan biased = in.slot.bias_ids;
  const IdSpan drafts = in.drafts;
  const IdSpan counted(in.slot.history.counted_ids, in.state.num_counted);
  const bool has_both = by.prompt != nullptr && !biased.empty();
  const auto in_prompt = [=](int id) { return (by.prompt[id >> 5] & bit_of(id)) != 0; };
  if (has_both) {
    team.for_each(size_of(biased), [&](int i) {
      if (!in_prompt(biased[i])) return;
      overlay.change(biased[i], [&](float x) { return with_repetition_penalty(x, by.repetition); });
    });
  }
  const auto repetition_of = [=](int id) {
    return has_both && in_prompt(id) && sorted_contains(biased, id) ? 1 : by.repetition;
  };
  struct Counted {
    int count;
    float repetition;
  };
  if (!counted.empty() || !drafts.empty()) {
    overlay.change_each(
        size_of(counted), [=](int i) { return counted[i]; },
        [=, counts = in.slot.history.counts](int i) {
          return Counted{counts[i], has_both ? repetition_of(counted[i]) : by.repetition};
        },
        [=](int id, float x, Counted token) {
          const int drafted = Team::kParallelRows ? occurrences(drafts, id) : 0;
          return penalise(x, token.count + drafted, token.repetition, by);
        });
  }
  if (Team::kParallelRows && !drafts.empty()) {
    team.for_each(size_of(drafts), [&](int d) {
      const int id = drafts[d];
      if (occurrences(drafts.first(d), id) > 0) return;
      if (sorted_contains(biased, id) ? occurrences(counted, id) > 0 : overlay.has_changed(id))
        return;
      overlay.change(
          id, [&](float x) { return penalise(x, occurrences(drafts, id), repetition_of(id), by); });
    });
  }
  if (by.prompt != nullptr) overlay.penalise_unchanged(by.prompt, by.repetition);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::dry>, const EditInput& in, Overlay<Team>& overlay) {
  apply_dry(overlay.team(), in.slot, in.state, overlay);
}

template <class Team>
SAMEDRAW_TEAM void mask_all_but(int token, Overlay<Team>& overlay) {
  overlay.mask([=](int w) { return w == token >> 5 ? bit_of(token) : 0U; });
}

// A forced token gets the logit 0, whatever the model gave it. No later edit applies to that row.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::position_edits>, const EditInput& in, Overlay<Team>& overlay) {
  Team& team = overlay.team();
  const PositionEdits& edits = in.slot.position_edits;
  const int length = in.state.length;
  if (const int forced = edits.forced_at(length); forced >= 0) {
    overlay.allow_changes();
    team.once([&] { overlay.change(forced, [](float /*x*/) { return 0.0F; }); });
    return mask_all_but(forced, overlay);
  }
  if (length > edits.boosted_after) {
    const IdSpan endings = in.slot.stopping.ids.first(in.slot.stopping.num_stop_ids);
    const float gain = saturate(power(edits.boost, length - edits.boosted_after) - 1);
    const auto boost = [=](float x) { return x == kInfinity ? x : x + greater(x, -x) * gain; };
    overlay.allow_changes();
    team.for_each(size_of(endings), [&](int i) { overlay.change(endings[i], boost); });
  }
  if (length == edits.suppressed_at) {
    overlay.allow_bans();
    team.for_each(size_of(edits.suppressed), [&](int i) { overlay.ban(edits.suppressed[i]); });
  }
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::grammar>, const EditInput& in, Overlay<Team>& overlay) {
  overlay.mask_summarized(reinterpret_cast<const std::uint32_t*>(in.grammar));
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::allowed_token_ids>, const EditInput& in,
                         Overlay<Team>& overlay) {
  overlay.mask_summarized(in.slot.allowed);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::bad_words>, const EditInput& in, Overlay<Team>& overlay) {
  const Slot& slot = in.slot;
  overlay.allow_bans();
  overlay.team().for_each(size_of(slot.bad_word_ends), [&](int w) {
    const int begin = w == 0 ? 0 : slot.bad_word_ends[w - 1];
    const int last = slot.bad_word_ends[w] - 1;
    if (ends_with(slot.history.tokens, slot.prompt_length, in.state.length,
                  slot.bad_word_ids + begin, last - begin)) {
      overlay.ban(slot.bad_word_ids[last]);
    }
  });
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::no_repeat_ngram>, const EditInput& in,
                         Overlay<Team>& overlay) {
  ban_ngrams(overlay.team(), in.slot, in.state, overlay);
}

// Allows only the next token of the closing phrase. If the history already ends in a prefix of that
// phrase, it continues from the longest such prefix.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::thinking_token_budget>, const EditInput& in,
                         Overlay<Team>& overlay) {
  const Slot& slot = in.slot;
  const SlotState& state = in.state;
  const IdSpan closing = slot.thinking.closing;
  const int matched = overlay.team().max(size_of(closing), 0, [&](int n) {
    return ends_with(slot.history.tokens, state.thinking_since, state.length, closing.data(), n)
               ? n
               : 0;
  });
  mask_all_but(closing[matched], overlay);
}

// Bans the stop ids, unless no other token is left.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::min_tokens>, const EditInput& in, Overlay<Team>& overlay) {
  Team& team = overlay.team();
  const IdSpan ids = in.slot.stopping.ids;
  const Row& row = overlay.refresh_maxima();
  const std::uint64_t live_ids =
      team.sum(size_of(ids), [&](int i) { return logit_of(team, row, ids[i]) > -kInfinity; });
  const std::uint64_t live_tiles =
      team.sum(row.tiles(), [&](int t) { return row.tile_max[t] > -kInfinity; });
  if (live_tiles <= live_ids) {
    Row& held = team.work().edited;  // the fast path scans only the rows that the team holds
    team.once([&] { held = row; });
    const bool would_empty = team.sum_terms(held, Band::everything(), CountTerm{})[0] == live_ids;
    if (would_empty) return;
  }
  overlay.allow_bans();
  team.for_each(size_of(ids), [&](int i) { overlay.ban(ids[i]); });
}

// All edits but the logits processors, which run on the host.
SAMEDRAW_INLINE constexpr bool is_edit(Stage stage) {
  return stage > Stage::raw && stage < Stage::logits_processors;
}

template <class Team>
SAMEDRAW_TEAM void apply_edits(const EditInput& in, const Trace& trace, Overlay<Team>& overlay) {
  // All conditions are read first. On a GPU, each would otherwise wait for its own loads.
  StageSet due = 0;
  for_each_stage([&]<Stage kStage>(Rule<kStage> /*rule*/) {
    if constexpr (is_edit(kStage)) due |= applies(kStage, in) ? set_of(kStage) : 0;
  });
  for_each_stage([&]<Stage kStage>(Rule<kStage> rule) {
    if constexpr (is_edit(kStage)) {
      if ((due & set_of(kStage)) == 0) return;
      apply(rule, in, overlay);
      if (kStage == Stage::position_edits && in.slot.position_edits.forced_at(in.state.length) >= 0)
        due = 0;
      trace.record_row(overlay.team(), kStage, overlay.row());
    }
  });
}

}  // namespace samedraw
