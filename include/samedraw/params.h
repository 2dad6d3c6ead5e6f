// A request's parameters. The table below is the one definition of each one's name, default, range
// and help text: the struct, its checks, the Python class, the CLI's flags and the docs follow it.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "samedraw/results.h"
#include "samedraw/stages.h"

namespace samedraw {

using TokenIds = std::vector<std::int32_t>;
using TokenLists = std::vector<TokenIds>;
using LogitBias = std::map<std::int32_t, double>;
using Int = std::int64_t;
// Holds both signed and unsigned 64-bit seeds. Two with the same 64 bits give the same draws.
__extension__ using Seed = __int128;

struct RepetitionDetection {
  Int min_pattern_size = 0;
  Int max_pattern_size = 0;  // 0 is off
  Int min_count = 0;
  // A loop inside an open think block closes that block, and the request goes on.
  bool end_thinking = false;
  bool operator==(const RepetitionDetection&) const = default;
};

// Once the output has `start` + n tokens, an ending token's logit x gains |x| (factor^n - 1).
struct LengthPenalty {
  Int start = 0;
  double factor = 1;
  bool operator==(const LengthPenalty&) const = default;
};

// The tokens whose logprobs are reported at each scored position of a prompt: one list for all
// positions, or a list for each. One of the two members must be empty.
struct PromptTokenIds {
  // NOLINTBEGIN(*-explicit-*): a list of either kind can be assigned to the parameter
  PromptTokenIds() = default;
  PromptTokenIds(std::initializer_list<std::int32_t> ids) : everywhere(ids) {}
  PromptTokenIds(TokenIds ids) : everywhere(std::move(ids)) {}
  PromptTokenIds(TokenLists lists) : by_place(std::move(lists)) {}
  // NOLINTEND(*-explicit-*)

  TokenIds everywhere;
  TokenLists by_place;  // A list for each scored position in turn. An id of -1 reports -inf.

  [[nodiscard]] bool empty() const { return everywhere.empty() && by_place.empty(); }
  bool operator==(const PromptTokenIds&) const = default;
};

// Edits `row` in place. If it throws a std::exception, its request alone fails.
using LogitsProcessor =
    std::function<void(std::span<const std::int32_t> prompt_token_ids,
                       std::span<const std::int32_t> output_token_ids, std::span<float> row)>;

// The order in which filters apply. Those that are left out follow, in the default order.
using FilterOrder = std::vector<Stage>;

// clang-format off
// X(type, name) for each parameter that can have another value inside a think block.
#define SAMEDRAW_THINKING_PARAMS(X) \
  X(double, temperature) \
  X(Int, top_k) \
  X(double, top_p) \
  X(double, min_p) \
  X(double, top_n_sigma) \
  X(double, typical_p) \
  X(double, epsilon_cutoff) \
  X(double, eta_cutoff) \
  X(double, xtc_probability) \
  X(double, xtc_threshold) \
  X(double, dynatemp_range) \
  X(double, dynatemp_exponent) \
  X(double, top_p_decay) \
  X(double, top_p_min) \
  X(FilterOrder, filter_order) \
  X(bool, p_less) \
  X(bool, keep_ties) \
  X(double, top_h)
// clang-format on

// The temperature and filters inside a think block. A field that is not set keeps the request's
// value.
struct ThinkingParams {
#define SAMEDRAW_MEMBER(type, name) std::optional<type> name = {};
  SAMEDRAW_THINKING_PARAMS(SAMEDRAW_MEMBER)
#undef SAMEDRAW_MEMBER
  bool operator==(const ThinkingParams&) const = default;
};

// Calls visit(name, pointer to member) for each field of `ThinkingParams`.
template <class F>
void for_each_thinking_field(F visit) {
#define SAMEDRAW_VISIT(type, name) visit(#name, &ThinkingParams::name);
  SAMEDRAW_THINKING_PARAMS(SAMEDRAW_VISIT)
#undef SAMEDRAW_VISIT
}

// The values that a numeric parameter may take.
struct Range {
  static constexpr double kNone = std::numeric_limits<double>::infinity();
  double least = -kNone;
  double most = kNone;
  bool least_excluded = false;
};

constexpr Range any_value() { return {}; }
constexpr Range at_least(double least) { return {least}; }
constexpr Range between(double least, double most) { return {least, most}; }
constexpr Range above(double least, double most = Range::kNone) { return {least, most, true}; }

// clang-format off
// X(type, name, default, range, help)
#define SAMEDRAW_PARAMS(X) \
  X(double, temperature, 1, at_least(0), \
    "Divides the logits. Below 1e-5 the request is greedy.") \
  X(Int, top_k, 0, at_least(-1), \
    "Keeps the k likeliest tokens. 0 and -1 are off.") \
  X(double, top_p, 1, above(0, 1), \
    "Keeps the fewest likeliest tokens whose probabilities add up to this.") \
  X(double, min_p, 0, between(0, 1), \
    "Keeps the tokens that are at least this fraction as likely as the top one.") \
  X(std::optional<Seed>, seed, {}, any_value(), \
    "Fixes the draws. Without it, or with -1, they are new each time, unless the runner has a seed.") \
  X(double, repetition_penalty, 1, above(0), \
    "Divides the positive logits, and multiplies the others, of tokens in the prompt or output.") \
  X(double, frequency_penalty, 0, any_value(), \
    "Is subtracted from a token's logit once for each time that the output has it.") \
  X(double, presence_penalty, 0, any_value(), \
    "Is subtracted from the logit of each token that the output has.") \
  X(LogitBias, logit_bias, {}, any_value(), \
    "Adds a number to the logits of some token ids.") \
  X(std::optional<TokenIds>, allowed_token_ids, {}, any_value(), \
    "Masks every other token.") \
  X(TokenLists, bad_words_token_ids, {}, any_value(), \
    "Token sequences that the output may not contain.") \
  X(Int, min_tokens, 0, at_least(0), \
    "Masks EOS and stop ids until the output is this long.") \
  X(std::optional<Int>, max_tokens, {}, at_least(1), \
    "Ends the request when the output is this long.") \
  X(TokenIds, stop_token_ids, {}, any_value(), \
    "Tokens that end the request.") \
  X(bool, ignore_eos, false, any_value(), \
    "Goes on after an EOS token.") \
  X(std::optional<Int>, logprobs, {}, at_least(-1), \
    "Reports the sampled token's logprob and those of the n likeliest. -1 is the whole vocabulary.") \
  X(TokenIds, logprob_token_ids, {}, any_value(), \
    "Reports the logprobs of these tokens.") \
  X(LogprobsMode, logprobs_mode, LogprobsMode::raw_logprobs, any_value(), \
    "The distribution that reported values come from.") \
  X(std::optional<Int>, prompt_logprobs, {}, at_least(-1), \
    "Like logprobs, for the prompt's tokens.") \
  X(Int, prompt_logprob_start, 0, at_least(0), \
    "The first prompt token that is scored.") \
  X(PromptTokenIds, prompt_logprob_token_ids, {}, any_value(), \
    "Reports the logprobs of these tokens at each scored position of the prompt, or of each one's own.") \
  X(std::optional<Int>, thinking_token_budget, {}, at_least(0), \
    "Forces the end marker once this many tokens follow an open start marker.") \
  X(TokenIds, trace_decode_token_ids, {}, any_value(), \
    "Tokens that the output starts with, in place of draws, with their true logprobs.") \
  X(std::optional<RepetitionDetection>, repetition_detection, {}, any_value(), \
    "Ends the request when the output ends in min_count copies of a pattern of such a size. With end_thinking, such a loop in a think block only closes the block.") \
  X(bool, return_sampling_mask, false, any_value(), \
    "Reports the set of tokens that each token was drawn from.") \
  X(std::optional<Int>, max_kept_tokens, {}, at_least(1), \
    "Cuts a reported set to its first so many tokens, and flags it. By default none is cut.") \
  X(bool, return_entropy, false, any_value(), \
    "Reports the entropy, in nats, of the distribution that logprobs_mode names.") \
  X(std::vector<LogitsProcessor>, logits_processors, {}, any_value(), \
    "Functions (prompt ids, output ids, fp32 row) -> row that run after the built-in edits.") \
  X(std::optional<Int>, penalty_last_n, {}, at_least(-1), \
    "Makes all three penalties count the last n tokens, prompt included. -1 is all of them.") \
  X(Int, no_repeat_ngram_size, 0, at_least(0), \
    "Masks tokens that would repeat an n-gram of this size. 0 is off.") \
  X(std::optional<Int>, no_repeat_ngram_window, {}, at_least(1), \
    "Bans only the n-grams that start within this many tokens of the end.") \
  X(TokenIds, no_repeat_ngram_exempt_ids, {}, any_value(), \
    "Tokens that the n-gram ban never masks.") \
  X(double, dry_multiplier, 0, at_least(0), \
    "Penalises tokens that would extend a repeat (DRY). 0 is off.") \
  X(double, dry_base, 1.75, at_least(1), \
    "Multiplies DRY's penalty for each further token of a repeat.") \
  X(Int, dry_allowed_length, 2, at_least(0), \
    "The length of repeat at which DRY's penalty starts.") \
  X(Int, dry_penalty_last_n, -1, at_least(-1), \
    "How many of the last tokens DRY searches. -1 is all of them.") \
  X(TokenIds, dry_breaker_ids, {}, any_value(), \
    "Tokens that end a repeat, and that DRY never penalises.") \
  X(double, top_n_sigma, 0, at_least(0), \
    "Keeps the logits within this many standard deviations of the top one. 0 is off.") \
  X(double, typical_p, 1, above(0, 1), \
    "Keeps the tokens whose surprise is nearest the entropy, up to this much probability.") \
  X(double, epsilon_cutoff, 0, between(0, 1), \
    "Drops tokens whose probability is below this.") \
  X(double, eta_cutoff, 0, between(0, 1), \
    "Drops tokens whose probability is below min(eta, sqrt(eta) * exp(-entropy)).") \
  X(double, xtc_probability, 0, between(0, 1), \
    "How often XTC drops all but the last of the tokens that reach xtc_threshold.") \
  X(double, xtc_threshold, 0.1, between(0, 1), \
    "The probability from which XTC counts a token as a top choice.") \
  X(double, dynatemp_range, 0, at_least(0), \
    "Moves the temperature by up to this much: down for peaked rows, up for flat ones.") \
  X(double, dynatemp_exponent, 1, at_least(0), \
    "The power of the normalised entropy that sets the dynamic temperature.") \
  X(double, top_p_decay, 1, above(0, 1), \
    "Multiplies top_p after each output token.") \
  X(double, top_p_min, 1e-6, above(0, 1), \
    "Where top_p's decay stops.") \
  X(std::optional<Int>, top_p_reset_id, {}, at_least(0), \
    "The token after which top_p's decay starts again.") \
  X(FilterOrder, filter_order, {}, any_value(), \
    "The order of the filters. Those left out follow in the default order.") \
  X(bool, p_less, false, any_value(), \
    "Keeps the tokens whose probability is at least the sum of all the squared probabilities.") \
  X(bool, keep_ties, false, any_value(), \
    "Makes top_k keep every token that is tied with the k-th, as transformers does.") \
  X(std::optional<double>, top_h, {}, above(0, 1), \
    "Keeps the likeliest tokens while their part of the first 100's entropy is at most this.") \
  X(bool, watermark, true, any_value(), \
    "Applies the runner's watermark, if it has one.") \
  X(std::optional<ThinkingParams>, thinking_params, {}, any_value(), \
    "A temperature and filters that replace the request's own while a think block is open.") \
  X(Int, min_length, 0, at_least(0), \
    "Masks EOS and stop ids until the prompt and output together are this long.") \
  X(TokenIds, begin_suppress_tokens, {}, any_value(), \
    "Tokens that the output cannot start with.") \
  X(std::optional<Int>, forced_bos_token_id, {}, at_least(0), \
    "Is forced as the history's second token, after a decoder's start token.") \
  X(std::optional<Int>, forced_eos_token_id, {}, at_least(0), \
    "Is forced as the last token that max_tokens, or else max_model_len, allows.") \
  X(std::optional<LengthPenalty>, exponential_decay_length_penalty, {}, any_value(), \
    "(start, factor): after start output tokens, EOS and stop ids grow likelier by that factor.")
// clang-format on

struct SamplingParams {
#define SAMEDRAW_MEMBER(type, name, initial, range, help) type name = initial;
  SAMEDRAW_PARAMS(SAMEDRAW_MEMBER)
#undef SAMEDRAW_MEMBER
  // Which of its prompt's completions this is. `for_completion` sets it.
  int completion_index = 0;

  // Throws ParameterError, or LimitError for too long a list, and names the field. Ids are checked
  // against `vocab_size` if given.
  void validate(std::optional<int> vocab_size = {}) const;

  [[nodiscard]] bool seeded() const { return seed && *seed != -1; }

  // The parameters of completion `index` of one prompt. Completion 0 keeps the seed, if there is
  // one, and the others get `derive_seed(seed, index)`.
  [[nodiscard]] SamplingParams for_completion(int index) const;

  // The parameters that apply inside a think block.
  [[nodiscard]] SamplingParams while_thinking() const;
};

struct Field {
  const char* name;
  Range range;
  const char* help;
};

// Calls visit(field, pointer to member) for each parameter.
template <class F>
void for_each_field(F visit) {
#define SAMEDRAW_VISIT(type, name, initial, range, help) \
  visit(Field{#name, range, help}, &SamplingParams::name);
  SAMEDRAW_PARAMS(SAMEDRAW_VISIT)
#undef SAMEDRAW_VISIT
}

// What a field accepts, in words.
std::string describe_allowed(std::string_view field_name);

LogprobsMode parse_logprobs_mode(std::string_view name);
Stage parse_filter(std::string_view name);
// "llama.cpp" or "transformers".
FilterOrder filter_preset(std::string_view name);

}  // namespace samedraw
