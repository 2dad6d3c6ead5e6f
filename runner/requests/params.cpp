#include "samedraw/params.h"

#include <algorithm>
#include <cmath>

#include "runner/checks.h"
#include "samedraw/limits.h"
#include "samedraw/seeds.h"
#include "sampling/support/float_mode.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

constexpr auto kFilterNames = std::span(kStageNames).subspan(kFirstFilter);

std::string bounds(const Range& range) {
  if (range.most != Range::kNone) {
    return concat(range.least_excluded ? " in (" : " in [", range.least, ", ", range.most, "]");
  }
  if (range.least == -Range::kNone) return "";
  return range.least_excluded ? concat(" above ", range.least)
                              : concat(", ", range.least, " or more");
}

// What a parameter of type `T` may be, in words.
template <class T>
std::string allowed(const Range& range, const T& /*type*/) {
  if constexpr (std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>) {
    return (range.most == Range::kNone ? "a finite fp32 number" : "a number") + bounds(range);
  }
  if constexpr (std::is_same_v<T, Int> || std::is_same_v<T, std::optional<Int>>)
    return "an integer" + bounds(range);
  if constexpr (std::is_same_v<T, bool>) return "true or false";
  if constexpr (std::is_same_v<T, std::optional<Seed>>) return "a 64-bit integer";
  if constexpr (std::is_same_v<T, TokenIds>) return "a list of token ids";
  if constexpr (std::is_same_v<T, std::optional<TokenIds>>) return "a non-empty list of token ids";
  if constexpr (std::is_same_v<T, TokenLists>) return "a list of non-empty lists of token ids";
  if constexpr (std::is_same_v<T, PromptTokenIds>)
    return "a list of token ids, or such a list for each scored position";
  if constexpr (std::is_same_v<T, LogitBias>)
    return "a map from token ids to finite fp32 numbers or -inf";
  if constexpr (std::is_same_v<T, LogprobsMode>) return "one of " + join(kLogprobsModeNames);
  if constexpr (std::is_same_v<T, std::vector<LogitsProcessor>>) return "a list of callables";
  if constexpr (std::is_same_v<T, FilterOrder>) {
    return "'llama.cpp', 'transformers' or a list of distinct names from " + join(kFilterNames);
  }
  if constexpr (std::is_same_v<T, std::optional<RepetitionDetection>>) {
    return "0 <= min_pattern_size <= max_pattern_size, with a min_count of 2 or more";
  }
  if constexpr (std::is_same_v<T, std::optional<LengthPenalty>>)
    return "a start of 0 or more and a finite factor above 0";
  if constexpr (std::is_same_v<T, std::optional<ThinkingParams>>) {
    std::vector<std::string_view> names;
    for_each_thinking_field([&](const char* name, auto /*member*/) { names.emplace_back(name); });
    return "a map with any of " + join(names);
  }
}

template <class T>
[[noreturn]] void refuse_value(const char* field, const T& value) {
  refuse<ParameterError>(field, " must be ", describe_allowed(field), ", got ", value);
}

// Where `name` is among the names that `field` may have.
std::ptrdiff_t index_of(const char* field, std::span<const std::string_view> names,
                        std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) refuse_value(field, concat("'", name, "'"));
  return found - names.begin();
}

bool finite_in_fp32(double x) { return std::isfinite(static_cast<float>(x)); }

// Checks the value of one parameter. There is a `check` for each type in the table.
class Checker {
 public:
  Checker(const Field& field, const std::optional<int>& vocab_size)
      : field_(field), vocab_size_(vocab_size) {}

  void check(bool /*any*/) const {}
  void check(double x) const {
    if (!finite_in_fp32(x) || !in_range(x)) reject(exact_text(x));
  }
  void check(Int x) const {
    if (!in_range(static_cast<double>(x))) reject(x);
  }
  void check(Seed seed) const {
    if (seed < INT64_MIN || seed > UINT64_MAX) reject(exact_text(static_cast<double>(seed)));
  }
  void check(LogprobsMode mode) const {
    if (static_cast<std::size_t>(mode) >= kLogprobsModeNames.size()) reject(static_cast<int>(mode));
  }

  void check(const TokenIds& ids) const {
    check_size(ids.size());
    for (const std::int32_t id : ids) check_id(id);
  }

  void check(const TokenLists& lists) const {
    std::size_t total = 0;
    for (const TokenIds& ids : lists) {
      if (ids.empty()) reject("an empty list among them");
      check(ids);
      check_size(total += ids.size());
    }
  }

  void check(const PromptTokenIds& named) const {
    if (!named.everywhere.empty() && !named.by_place.empty()) reject("both");
    check(named.everywhere);
    check_size(named.by_place.size());
    std::size_t total = 0;
    for (const TokenIds& ids : named.by_place) {
      check_size(total += ids.size());
      for (const std::int32_t id : ids) {
        if (id != kPaddingToken) check_id(id);
      }
    }
  }

  void check(const LogitBias& biases) const {
    check_size(biases.size());
    for (const auto& [id, bias] : biases) {
      check_id(id);
      if (!finite_in_fp32(bias) && bias != -Range::kNone)
        reject(concat(exact_text(bias), " for token ", id));
    }
  }

  void check(const RepetitionDetection& rule) const {
    if (rule.min_pattern_size < 0 || rule.max_pattern_size < rule.min_pattern_size ||
        rule.min_count < (rule.max_pattern_size > 0 ? 2 : 0)) {
      reject(concat("sizes ", rule.min_pattern_size, " to ", rule.max_pattern_size,
                    " and min_count ", rule.min_count));
    }
    if (rule.end_thinking && rule.max_pattern_size == 0)
      refuse<ParameterError>(field_.name, " has end_thinking, so it needs a max_pattern_size");
  }

  void check(const LengthPenalty& penalty) const {
    if (penalty.start < 0 || !(penalty.factor > 0) || !finite_in_fp32(penalty.factor))
      reject(concat(penalty.start, " and ", exact_text(penalty.factor)));
  }

  // `validate` checks these fields as part of `while_thinking()`.
  void check(const ThinkingParams& /*fields*/) const {}

  void check(const std::vector<LogitsProcessor>& processors) const {
    for (const LogitsProcessor& processor : processors) {
      if (!processor) reject("an empty function");
    }
  }

  void check(const FilterOrder& order) const {
    for (const Stage stage : order) {
      const auto index = static_cast<int>(stage);
      if (index < kFirstFilter || index >= kNumStages) reject(concat("stage number ", index));
      if (std::count(order.begin(), order.end(), stage) > 1)
        reject(concat(kStageNames[index], " twice"));
    }
  }

  template <class T>
  void check(const std::optional<T>& value) const {
    if (!value) return;
    if constexpr (std::is_same_v<T, TokenIds>) {
      if (value->empty()) reject("an empty list");
    }
    check(*value);
  }

  void check_id(Int id) const {
    const int size = vocab_size_.value_or(kMaxVocabSize);
    if (id < 0 || id >= size) {
      refuse<ParameterError>(field_.name, " has token id ", id, ", but ids must be in [0, ",
                             vocab_size_ ? concat(size) : "vocab_size", ")");
    }
  }

 private:
  [[nodiscard]] bool in_range(double x) const {
    const Range& range = field_.range;
    return (range.least_excluded ? x > range.least : x >= range.least) && x <= range.most;
  }

  void check_size(std::size_t size) const {
    if (size > kMaxListSize)
      refuse<LimitError>(field_.name, " has ", size, " ids, but the limit is ", kMaxListSize);
  }

  template <class T>
  [[noreturn]] void reject(const T& value) const {
    refuse_value(field_.name, value);
  }

  const Field& field_;
  const std::optional<int>& vocab_size_;
};

}  // namespace

void SamplingParams::validate(std::optional<int> vocab_size) const {
  const StandardFloatMode mode;
  for_each_field(
      [&](const Field& field, auto member) { Checker(field, vocab_size).check(this->*member); });
  for (const auto& [name, id] : {std::pair("top_p_reset_id", top_p_reset_id),
                                 std::pair("forced_bos_token_id", forced_bos_token_id),
                                 std::pair("forced_eos_token_id", forced_eos_token_id)}) {
    if (id) Checker({name, {}, ""}, vocab_size).check_id(*id);
  }
  if (static_cast<float>(repetition_penalty) == 0) {
    refuse<ParameterError>("repetition_penalty must be above 0 in fp32, got ",
                           exact_text(repetition_penalty));
  }
  if (!thinking_params) return;
  try {
    while_thinking().validate(vocab_size);
  } catch (const ParameterError& error) {
    refuse<ParameterError>("thinking_params: ", error.what());
  }
}

SamplingParams SamplingParams::for_completion(int index) const {
  check_range("a completion's index", index, 0, INT32_MAX);
  SamplingParams params = *this;
  params.completion_index = index;
  if (seed && seeded() && index > 0) params.seed = derive_seed(*seed, index);
  return params;
}

SamplingParams SamplingParams::while_thinking() const {
  SamplingParams params = *this;
  params.thinking_params.reset();
  if (!thinking_params) return params;
#define SAMEDRAW_REPLACE(type, name) \
  if (const auto& value = thinking_params->name) params.name = *value;
  // NOLINTNEXTLINE(bugprone-optional-value-conversion): only some of the fields are optional.
  SAMEDRAW_THINKING_PARAMS(SAMEDRAW_REPLACE)
#undef SAMEDRAW_REPLACE
  return params;
}

std::string describe_allowed(std::string_view field_name) {
  static const SamplingParams defaults;
  std::string words;
  for_each_field([&](const Field& field, auto member) {
    if (field_name == field.name) words = allowed(field.range, defaults.*member);
  });
  return words;
}

LogprobsMode parse_logprobs_mode(std::string_view name) {
  return static_cast<LogprobsMode>(index_of("logprobs_mode", kLogprobsModeNames, name));
}

Stage parse_filter(std::string_view name) {
  return static_cast<Stage>(kFirstFilter + index_of("filter_order", kFilterNames, name));
}

FilterOrder filter_preset(std::string_view name) {
  using enum Stage;
  if (name == "llama.cpp") return {top_n_sigma, top_k, typical_p, top_p, min_p, xtc, temperature};
  if (name == "transformers")
    return {temperature, top_h, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff};
  refuse_value("filter_order", concat("'", name, "'"));
}

}  // namespace samedraw
