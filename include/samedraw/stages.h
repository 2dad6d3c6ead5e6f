// The stages of the pipeline. The table below is the one definition of each one's name, place in
// the order, condition and needs. Its rule is an `apply` in sampling/rules/edits.h or filters.h.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace samedraw {

// clang-format off
// X(name, whether a request has it, a number for its rule, traits: see sampling/jobs/stage_traits.h)
#define SAMEDRAW_STAGES(X) \
  /* Controls that follow the history, and have no rule of their own for a row. */ \
  X(thinking_params, params.thinking_params.has_value(), 0, kReadsHistory | kHasState) \
  X(top_p_reset_id, params.top_p_reset_id.has_value(), 0, kReadsHistory | kHasState) \
  X(repetition_detection, detects_repetition(params, config), 0, kHasState) \
  /* The logits as the model gave them. */ \
  X(raw, false, 0, 0) \
  /* Edits, in the order that they apply. A grammar comes with the step, not with the request. */ \
  X(logit_bias, !params.logit_bias.empty(), 0, 0) \
  X(penalties, has_penalties(params), 0, kHasState) \
  X(dry, has_dry(params), 0, kReadsHistory | kHasState | kNeedsLongList) \
  X(position_edits, has_position_edits(params), 0, kReadsLength | kForcesToken) \
  X(grammar, false, 0, 0) \
  X(allowed_token_ids, params.allowed_token_ids.has_value(), 0, 0) \
  X(bad_words, !params.bad_words_token_ids.empty(), 0, kReadsHistory) \
  X(no_repeat_ngram, params.no_repeat_ngram_size > 0, 0, kReadsHistory | kHasState) \
  X(thinking_token_budget, ends_thinking(params), 0, kReadsHistory | kHasState | kForcesToken) \
  X(min_tokens, params.min_tokens > 0 || params.min_length > 0, 0, kReadsLength) \
  X(logits_processors, !params.logits_processors.empty(), 0, kReadsLength) \
  /* Filters, in their default order. A greedy request has none. */ \
  X(temperature, true, 0, kOnFastPath) \
  X(top_n_sigma, params.top_n_sigma > 0, params.top_n_sigma, 0) \
  X(top_h, params.top_h.has_value(), params.top_h.value_or(1), 0) \
  X(min_p, params.min_p > 0, params.min_p, kOnFastPath) \
  X(top_k, params.top_k > 0 && params.top_k < config.vocab_size, 0, kOnFastPath) \
  X(top_p, params.top_p < 1 || params.top_p_decay < 1, params.top_p, kOnFastPath | kSumsMass) \
  X(typical_p, params.typical_p < 1, params.typical_p, kSumsMass | kSumsEntropy) \
  X(epsilon_cutoff, params.epsilon_cutoff > 0, params.epsilon_cutoff, kSumsMass) \
  X(eta_cutoff, params.eta_cutoff > 0, params.eta_cutoff, kSumsMass | kSumsEntropy) \
  X(p_less, params.p_less, 0, kSumsMass) \
  X(xtc, params.xtc_probability > 0, params.xtc_probability, kSumsMass)
// clang-format on

enum class Stage : std::uint8_t {
#define SAMEDRAW_ENUMERATOR(name, ...) name,
  SAMEDRAW_STAGES(SAMEDRAW_ENUMERATOR)
#undef SAMEDRAW_ENUMERATOR
};

inline constexpr std::array kStageNames = {
#define SAMEDRAW_NAME(name, ...) std::string_view(#name),
    SAMEDRAW_STAGES(SAMEDRAW_NAME)
#undef SAMEDRAW_NAME
};

inline constexpr int kNumStages = kStageNames.size();
inline constexpr int kFirstFilter = static_cast<int>(Stage::temperature);
inline constexpr int kNumFilters = kNumStages - kFirstFilter;

}  // namespace samedraw
