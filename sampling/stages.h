// The names of the pipeline's stages and outcomes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace samedraw {

enum class Stage : std::uint8_t {
  raw,
  // Edits, in the order that they apply.
  logit_bias,
  penalties,
  dry,
  grammar,
  allowed_token_ids,
  bad_words,
  no_repeat_ngram,
  thinking_token_budget,
  min_tokens,
  logits_processors,
  // Filters, in their default order.
  temperature,
  top_n_sigma,
  min_p,
  top_k,
  top_p,
  typical_p,
  epsilon_cutoff,
  eta_cutoff,
  xtc,
};

inline constexpr int kNumStages = static_cast<int>(Stage::xtc) + 1;
inline constexpr int kFirstFilter = static_cast<int>(Stage::temperature);
inline constexpr int kNumFilters = kNumStages - kFirstFilter;

inline constexpr std::array<std::string_view, kNumStages> kStageNames = {"raw",
                                                                         "logit_bias",
                                                                         "penalties",
                                                                         "dry",
                                                                         "grammar",
                                                                         "allowed_token_ids",
                                                                         "bad_words",
                                                                         "no_repeat_ngram",
                                                                         "thinking_token_budget",
                                                                         "min_tokens",
                                                                         "logits_processors",
                                                                         "temperature",
                                                                         "top_n_sigma",
                                                                         "min_p",
                                                                         "top_k",
                                                                         "top_p",
                                                                         "typical_p",
                                                                         "epsilon_cutoff",
                                                                         "eta_cutoff",
                                                                         "xtc"};

enum class LogprobsMode : std::uint8_t {
  raw_logprobs,
  raw_logits,
  tempered_logprobs,
  processed_logprobs,
  processed_logits,
};

inline constexpr std::array<std::string_view, 5> kLogprobsModeNames = {
    "raw_logprobs", "raw_logits", "tempered_logprobs", "processed_logprobs", "processed_logits"};

enum class FinishReason : std::int32_t { none, stop, length, repetition, error };

inline constexpr std::array<std::string_view, 5> kFinishReasonNames = {"", "stop", "length",
                                                                       "repetition", "error"};

// Why a request ended with `FinishReason::error`.
enum class Fault : std::int32_t {
  none,
  no_finite_logit,
  all_masked,
  processor_failed,
  history_full,
  not_prepared,
  bad_token,
};

}  // namespace samedraw
