#include "runner/requests/slot_builder.h"

#include <algorithm>

#include "runner/requests/controls.h"
#include "runner/requests/request_seed.h"
#include "runner/requests/watermark_keys.h"
#include "sampling/row/arithmetic.h"
#include "sampling/support/float_mode.h"

namespace samedraw {
namespace {

// Clamps to an int. No history is that long, so a larger count would act the same.
int capped(Int count) { return static_cast<int>(std::min<Int>(count, kUnbounded)); }
// -1 means the whole history.
int window_of(Int last_n) { return last_n < 0 ? kUnbounded : capped(last_n); }

TokenIds sorted_set(TokenIds ids) {
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

// A bit for each token, padded to whole tiles. Ids outside the vocabulary are left out.
std::vector<std::int32_t> bitmap_of(IdSpan ids, int vocab_size) {
  std::vector<std::int32_t> bitmap(std::size_t{kTileWords} * tiles_for(vocab_size));
  for (const int id : ids) {
    if (id >= 0 && id < vocab_size) bitmap[id / 32] |= static_cast<std::int32_t>(bit_of(id));
  }
  return bitmap;
}

Filters filters_of(const SamplingParams& params, const RunnerConfig& config) {
  StageSet stages = stages_of(params, config) & kFilters;
  Filters filters{
      .greedy = is_greedy(params),
      .keep_ties = params.keep_ties,
      .count = 0,
      .order = {},
      .temperature = static_cast<float>(params.temperature),
      .top_k = capped(params.top_k),
      .stages = stages,
      .top_p_decay = params.top_p_decay,
      .top_p_min = params.top_p_min,
      .xtc_threshold = params.xtc_threshold,
      .dynatemp_range = params.dynatemp_range,
      .dynatemp_exponent = params.dynatemp_exponent,
      .values = {},
  };
#define SAMEDRAW_VALUE(name, on, value, traits) static_cast<double>(value),
  const std::array values = {SAMEDRAW_STAGES(SAMEDRAW_VALUE)};
#undef SAMEDRAW_VALUE
  std::copy(values.begin() + kFirstFilter, values.end(), filters.values.begin());

  const auto add_once = [&](Stage stage) {
    if ((stages & set_of(stage)) != 0) filters.order[filters.count++] = stage;
    stages &= ~set_of(stage);
  };
  for (const Stage stage : params.filter_order) add_once(stage);
  for (int stage = kFirstFilter; stage < kNumStages; ++stage) add_once(static_cast<Stage>(stage));
  return filters;
}

Marking marking_of(const Watermark& watermark, int prompt_length) {
  constexpr int kVllmHistory = 8192;
  // vLLM marks a token once its whole context lies in the output. SGLang marks from the first
  // output token on, with as much context as the history has.
  const bool vllm = watermark.scheme == WatermarkScheme::vllm;
  const int width = watermark.context_width;
  const int first_marked = std::max(vllm ? prompt_length + width : prompt_length, 1);
  return {.keys = keys_of(watermark),
          .max_probability = watermark.max_probability,
          .prompt_tail = {},
          .width = width,
          .first_marked = first_marked,
          .first_searched = watermark.search_prompt ? width : std::max(first_marked, width),
          .max_history = window_of(watermark.max_history.value_or(vllm ? kVllmHistory : -1))};
}

ReportOptions report_options_of(const SamplingParams& params, const Slot& slot, int vocab_size) {
  ReportOptions report = report_options_for(params.logprobs, params.logprob_token_ids, vocab_size);
  report.mode = params.logprobs_mode;
  report.entropy = params.return_entropy;
  if (params.return_sampling_mask) {
    const auto most_under = [&](const Filters& filters) {
      return filters.has(Stage::top_k) && !filters.keep_ties ? filters.top_k : vocab_size;
    };
    const int most = std::max(most_under(slot.filters), most_under(slot.thinking_filters));
    report.max_kept = std::min(capped(params.max_kept_tokens.value_or(most)), most);
    // Up to here, room for every id takes little more memory than a bitmap does.
    report.kept_bitmaps = report.max_kept > 4 * kMostOrderedKept;
  }
  report.logprobs = report.logprobs || report.entropy || report.max_kept > 0;
  return report;
}

}  // namespace

ReportOptions report_options_for(std::optional<Int> top_n, const TokenIds& named_ids,
                                 int vocab_size) {
  return {.logprobs = top_n || !named_ids.empty(),
          .whole_vocab = top_n == -1,
          .top_n = static_cast<int>(std::clamp<Int>(top_n.value_or(0), 0, vocab_size)),
          .num_named = static_cast<int>(named_ids.size())};
}

SlotBuilder::SlotBuilder(const RunnerConfig& config, const SamplingParams& params,
                         std::string_view req_id, IdSpan prompt) {
  const StandardFloatMode mode;
  const int prompt_length = size_of(prompt);
  const std::optional<std::uint64_t> seed = given_seed(config, params, req_id);
  slot_.seed = seed ? *seed : fresh_seed();
  slot_.position_offset = ~0U;
  slot_.prompt_length = prompt_length;
  slot_.most_tokens = config.max_model_len;
  slot_.when_full = Fault::history_full;
  slot_.fails_on_nan = config.on_nan == OnNan::fail;
  slot_.top_p_reset_id = capped(params.top_p_reset_id.value_or(-1));
  slot_.filters = filters_of(params, config);
  slot_.thinking_filters =
      params.thinking_params ? filters_of(params.while_thinking(), config) : slot_.filters;
  slot_.stages = stages_of(params, config) | slot_.thinking_filters.stages;
  slot_.report = report_options_of(params, slot_, config.vocab_size);
  if (config.watermark && is_marked(params, config)) {
    slot_.watermark = marking_of(*config.watermark, prompt_length);
    const IdSpan tail = prompt.last(std::min(prompt_length, slot_.watermark.width));
    pack(slot_.watermark.prompt_tail, {tail.begin(), tail.end()});
  }
  pack(slot_.named_ids, params.logprob_token_ids);
  pack(slot_.forced_ids, params.trace_decode_token_ids);
  add_edits(config, params, prompt);
  add_thinking(config, params);
  add_stopping(config, params);
  add_position_edits(params);
}

void SlotBuilder::add_edits(const RunnerConfig& config, const SamplingParams& params,
                            IdSpan prompt) {
  TokenIds bias_ids;
  std::vector<std::int32_t> bias_bits;
  for (const auto& [id, bias] : params.logit_bias) {
    bias_ids.push_back(id);
    bias_bits.push_back(bits_as<std::int32_t>(static_cast<float>(bias)));
  }
  pack(slot_.bias_ids, bias_ids);
  pack(slot_.bias_values, bias_bits);

  slot_.penalties = {static_cast<float>(params.repetition_penalty),
                     static_cast<float>(params.frequency_penalty),
                     static_cast<float>(params.presence_penalty),
                     window_of(params.penalty_last_n.value_or(0)), nullptr};
  Penalties& penalties = slot_.penalties;
  const bool repeats = slot_.has(Stage::penalties) && penalties.repetition != 1;
  if (repeats && penalties.window == 0 && !prompt.empty())
    pack(penalties.prompt, bitmap_of(prompt, config.vocab_size));

  if (slot_.has(Stage::dry)) {
    const auto base = static_cast<float>(params.dry_base);
    const int max_exponent = base > 1 ? capped(static_cast<Int>(88.72 / logarithm(base))) : 0;
    slot_.dry = {window_of(params.dry_penalty_last_n),
                 capped(params.dry_allowed_length),
                 max_exponent,
                 static_cast<float>(params.dry_multiplier),
                 base,
                 {}};
    pack(slot_.dry.breakers, sorted_set(params.dry_breaker_ids));
  }

  if (params.allowed_token_ids)
    pack(slot_.allowed, bitmap_of(*params.allowed_token_ids, config.vocab_size));

  TokenIds word_ids;
  std::vector<std::int32_t> word_ends;
  for (const TokenIds& word : params.bad_words_token_ids) {
    word_ids.insert(word_ids.end(), word.begin(), word.end());
    word_ends.push_back(static_cast<std::int32_t>(word_ids.size()));
  }
  pack(slot_.bad_word_ids, word_ids);
  pack(slot_.bad_word_ends, word_ends);

  slot_.ngram = {capped(params.no_repeat_ngram_size),
                 window_of(params.no_repeat_ngram_window.value_or(-1)),
                 {}};
  pack(slot_.ngram.exempt, sorted_set(params.no_repeat_ngram_exempt_ids));
}

void SlotBuilder::add_thinking(const RunnerConfig& config, const SamplingParams& params) {
  if (!slot_.has(Stage::thinking_token_budget) && !slot_.has(Stage::thinking_params)) return;
  Thinking& thinking = slot_.thinking;
  thinking.budget = capped(params.thinking_token_budget.value_or(kUnbounded));
  thinking.ends_at_loop = ends_thinking_at_loop(params);
  pack(thinking.start, config.think_start_ids);
  pack(thinking.end, config.think_end_ids);
  pack(thinking.closing,
       config.think_closing_ids.empty() ? config.think_end_ids : config.think_closing_ids);
}

// The lengths are those at which transformers applies each control.
void SlotBuilder::add_position_edits(const SamplingParams& params) {
  if (!slot_.has(Stage::position_edits)) return;
  const int prompt_length = slot_.prompt_length;
  const auto forced = [](int length, std::optional<Int> token) {
    return PositionEdits::Forced{token ? length : -1, capped(token.value_or(0))};
  };
  const LengthPenalty penalty =
      params.exponential_decay_length_penalty.value_or(LengthPenalty{kUnbounded, 1});
  const bool starts_with_bos = params.forced_bos_token_id && prompt_length <= 1;
  slot_.position_edits = {.first = forced(1, params.forced_bos_token_id),
                          .last = forced(slot_.stopping.max_length - 1, params.forced_eos_token_id),
                          .suppressed_at = prompt_length + static_cast<int>(starts_with_bos),
                          .suppressed = {},
                          .boosted_after = capped(Int{prompt_length} + capped(penalty.start)),
                          .boost = penalty.factor};
  pack(slot_.position_edits.suppressed, params.begin_suppress_tokens);
}

void SlotBuilder::add_stopping(const RunnerConfig& config, const SamplingParams& params) {
  Stopping& stop = slot_.stopping;
  stop.on = config.stop;
  const Int max_tokens = capped(params.max_tokens.value_or(kUnbounded));
  stop.max_length = std::min(capped(slot_.prompt_length + max_tokens), config.max_model_len);

  // The ids that end the request come first, in order. With `ignore_eos` the EOS ids follow them,
  // since `min_tokens` still masks those.
  TokenIds ids = sorted_set(params.stop_token_ids);
  const auto own = static_cast<int>(ids.size());
  for (const int eos : sorted_set(config.eos_token_ids)) {
    if (!std::binary_search(ids.begin(), ids.begin() + own, eos)) ids.push_back(eos);
  }
  if (!params.ignore_eos) std::inplace_merge(ids.begin(), ids.begin() + own, ids.end());
  stop.num_stop_ids = params.ignore_eos ? own : static_cast<int>(ids.size());
  const Int min_tokens = std::max(params.min_tokens, params.min_length - slot_.prompt_length);
  stop.min_tokens = ids.empty() ? 0 : capped(min_tokens);
  pack(stop.ids, ids);

  if (const auto& rule = params.repetition_detection;
      rule && slot_.has(Stage::repetition_detection)) {
    stop.min_pattern_size = std::max(capped(rule->min_pattern_size), 1);
    stop.max_pattern_size = capped(rule->max_pattern_size);
    stop.min_count = capped(rule->min_count);
  }
}

template <class Pointer>
void SlotBuilder::pack(Pointer& field, const std::vector<std::int32_t>& values) {
  if (values.empty()) return;
  bind_fields_.emplace_back(
      [&field, offset = arrays_.size(), size = values.size()](const std::int32_t* base) {
        if constexpr (std::is_same_v<Pointer, IdSpan>) {
          field = {base + offset, size};
        } else {
          field = reinterpret_cast<Pointer>(base + offset);
        }
      });
  arrays_.insert(arrays_.end(), values.begin(), values.end());
}

const Slot& SlotBuilder::slot_at(const std::int32_t* base) {
  for (const auto& bind : bind_fields_) bind(base);
  return slot_;
}

ScratchNeeds needs_of(const Slot& slot, int vocab_size) {
  return {vocab_size, 0, slot.has_any(kEdits),
          slot.has_any(stages_with(kNeedsLongList)) || needs_long_lists(slot.report)};
}

}  // namespace samedraw
