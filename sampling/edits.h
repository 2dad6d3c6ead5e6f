// The edits: bias, penalties and masks.
#pragma once

#include "sampling/repeats.h"
#include "sampling/trace.h"

namespace samedraw {

template <class Team>
SAMEDRAW_TEAM void add_bias(Team& team, const Slot& slot, Overlay<Team>& overlay) {
  overlay.allow_changes();
  team.for_each(size_of(slot.bias_ids), [&](int i) {
    overlay.change(slot.bias_ids[i], [&](float x) { return x + slot.bias_values[i]; });
  });
}

template <class Team>
SAMEDRAW_TEAM void apply_penalties(Team& team, const Slot& slot, const SlotState& state,
                                   Overlay<Team>& overlay) {
  overlay.allow_changes();
  // Copies, which the loop's stores cannot alias.
  team.for_each(state.num_counted, [overlay, by = slot.penalties, history = slot.history](int i) {
    overlay.change(history.counted_ids[i], [&](float x) {
      const int count = history.counts[i] >> 1;
      // One of the two is 0. A branch on the sign would be mispredicted half of the time.
      x = greater(0.0F, x) / by.repetition + lesser(0.0F, x) * by.repetition;
      return x - by.frequency * static_cast<float>(count) -
             by.presence * static_cast<float>(lesser(count, 1));
    });
  });
}

template <class Team>
SAMEDRAW_TEAM void ban_bad_words(Team& team, const Slot& slot, const SlotState& state,
                                 Overlay<Team>& overlay) {
  overlay.allow_bans();
  team.for_each(size_of(slot.bad_word_ends), [&](int w) {
    const int begin = w == 0 ? 0 : slot.bad_word_ends[w - 1];
    const int last = slot.bad_word_ends[w] - 1;
    if (ends_with(slot.history.tokens, slot.prompt_length, state.length, slot.bad_word_ids + begin,
                  last - begin)) {
      overlay.ban(slot.bad_word_ids[last]);
    }
  });
}

// Forces the next id of the closing phrase, after whatever part of it ends the thinking already.
template <class Team>
SAMEDRAW_TEAM void close_thinking(Team& team, const Slot& slot, const SlotState& state,
                                  Overlay<Team>& overlay) {
  const IdSpan closing = slot.thinking.closing;
  const int said = team.max(size_of(closing), 0, [&](int n) {
    return ends_with(slot.history.tokens, state.thinking_since, state.length, closing.data(), n)
               ? n
               : 0;
  });
  const int forced = closing[said];
  overlay.mask([=](int w) { return w == forced >> 5 ? bit_of(forced) : 0U; });
}

template <class Team>
SAMEDRAW_TEAM void ban_stop_ids(Team& team, IdSpan ids, Overlay<Team>& overlay) {
  const Row& row = overlay.settle();
  const std::uint64_t live_ids =
      team.sum(size_of(ids), [&](int i) { return row.at(ids[i]) > -kInfinity; });
  const std::uint64_t live_tiles =
      team.sum(row.tiles(), [&](int t) { return row.tile_max[t] > -kInfinity; });
  const bool would_empty =
      live_tiles <= live_ids && team.sum_terms(row, Band::everything(), CountTerm{})[0] == live_ids;
  if (would_empty) return;
  overlay.allow_bans();
  team.for_each(size_of(ids), [&](int i) { overlay.ban(ids[i]); });
}

// `grammar` is this row of the bitmask, or null.
template <class Team>
SAMEDRAW_TEAM void apply_edits(Team& team, const Slot& slot, const SlotState& state,
                               const std::int32_t* grammar, const Trace& trace,
                               Overlay<Team>& overlay) {
  const auto stage = [&](Stage name, bool on, auto edit) {
    if (!on) return;
    edit();
    trace.record_row(team, name, overlay.row());
  };
  stage(Stage::logit_bias, !slot.bias_ids.empty(), [&] { add_bias(team, slot, overlay); });
  stage(Stage::penalties, slot.penalties.on, [&] { apply_penalties(team, slot, state, overlay); });
  stage(Stage::dry, slot.dry.window > 0, [&] { apply_dry(team, slot, state, overlay); });
  stage(Stage::grammar, grammar != nullptr,
        [&] { overlay.mask([=](int w) { return static_cast<std::uint32_t>(grammar[w]); }); });
  stage(Stage::allowed_token_ids, slot.allowed != nullptr,
        [&] { overlay.mask([allowed = slot.allowed](int w) { return allowed[w]; }); });
  stage(Stage::bad_words, !slot.bad_word_ends.empty(),
        [&] { ban_bad_words(team, slot, state, overlay); });
  stage(Stage::no_repeat_ngram, slot.ngram.size > 0,
        [&] { ban_ngrams(team, slot, state, overlay); });
  stage(Stage::thinking_token_budget,
        state.thinking_since >= 0 && state.length - state.thinking_since >= slot.thinking.budget,
        [&] { close_thinking(team, slot, state, overlay); });
  stage(Stage::min_tokens, state.length - slot.prompt_length < slot.stopping.min_tokens,
        [&] { ban_stop_ids(team, slot.stopping.ids, overlay); });
}

}  // namespace samedraw
