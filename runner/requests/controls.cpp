#include "runner/requests/controls.h"

#include <algorithm>
#include <bit>

#include "sampling/rules/filters.h"

namespace samedraw {
namespace {

// The table of stages calls these. They compare in fp32, as the rules compute in it.
bool has_penalties(const SamplingParams& params) {
  return params.penalty_last_n != 0 && (static_cast<float>(params.repetition_penalty) != 1 ||
                                        static_cast<float>(params.frequency_penalty) != 0 ||
                                        static_cast<float>(params.presence_penalty) != 0);
}

bool has_dry(const SamplingParams& params) {
  return params.dry_penalty_last_n != 0 && static_cast<float>(params.dry_multiplier) > 0;
}

bool has_position_edits(const SamplingParams& params) {
  return params.forced_bos_token_id || params.forced_eos_token_id ||
         params.exponential_decay_length_penalty || !params.begin_suppress_tokens.empty();
}

bool ends_thinking(const SamplingParams& params) {
  return params.thinking_token_budget || ends_thinking_at_loop(params);
}

bool detects_repetition(const SamplingParams& params, const RunnerConfig& config) {
  const auto& rule = params.repetition_detection;
  return rule && rule->max_pattern_size > 0 && (config.stop || rule->end_thinking);
}

}  // namespace

bool is_greedy(const SamplingParams& params) { return params.temperature < kLeastTemperature; }

bool draws(const SamplingParams& params) {
  const auto& thinking = params.thinking_params;
  return !is_greedy(params) || (thinking && thinking->temperature >= kLeastTemperature);
}

bool is_marked(const SamplingParams& params, const RunnerConfig& config) {
  return config.watermark && params.watermark && draws(params);
}

bool ends_thinking_at_loop(const SamplingParams& params) {
  return params.repetition_detection && params.repetition_detection->end_thinking;
}

StageSet stages_of(const SamplingParams& params, const RunnerConfig& config) {
  StageSet stages = 0;
#define SAMEDRAW_ADD(name, on, ...) stages |= (on) ? set_of(Stage::name) : 0;
  SAMEDRAW_STAGES(SAMEDRAW_ADD)
#undef SAMEDRAW_ADD
  return is_greedy(params) ? stages & ~kFilters : stages;
}

std::string_view control_with_history(const SamplingParams& params, const RunnerConfig& config) {
  StageSet stages = stages_of(params, config);
  const auto is_one_token = [](const TokenIds& word) { return word.size() == 1; };
  if (std::ranges::all_of(params.bad_words_token_ids, is_one_token))
    stages &= ~set_of(Stage::bad_words);
  stages &= stages_with(kReadsHistory) | stages_with(kHasState) | stages_with(kReadsLength);
  if (stages != 0) return kStageNames[std::countr_zero(stages)];
  if (!params.trace_decode_token_ids.empty()) return "trace_decode_token_ids";
  if (params.top_p_decay < 1 && !is_greedy(params)) return "top_p_decay";
  return params.max_tokens && config.stop ? "max_tokens" : "";
}

std::string_view control_with_prompt(const SamplingParams& params, const RunnerConfig& config) {
  if (has_penalties(params) && (params.repetition_penalty != 1 || params.penalty_last_n))
    return "penalties";
  if (params.min_length > 0) return "min_length";
  if (params.forced_bos_token_id) return "forced_bos_token_id";
  if (params.forced_eos_token_id && !params.max_tokens) return "forced_eos_token_id";
  const StageSet stages = stages_of(params, config) &
                          (set_of(Stage::dry) | set_of(Stage::no_repeat_ngram) |
                           set_of(Stage::thinking_params) | set_of(Stage::thinking_token_budget));
  return stages != 0 ? kStageNames[std::countr_zero(stages)] : "";
}

}  // namespace samedraw
