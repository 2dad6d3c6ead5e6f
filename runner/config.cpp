// Checks a runner's settings, and its watermark's.
#include "samedraw/config.h"

#include <algorithm>

#include "runner/checks.h"
#include "samedraw/limits.h"
#include "sampling/support/refuse.h"

namespace samedraw {

OnNan parse_on_nan(std::string_view name) {
  if (name != "fail" && name != "mask") refuse("on_nan must be 'fail' or 'mask', got '", name, "'");
  return name == "fail" ? OnNan::fail : OnNan::mask;
}

WatermarkScheme parse_watermark_scheme(std::string_view name) {
  const auto* found = std::ranges::find(kWatermarkSchemeNames, name);
  if (found == kWatermarkSchemeNames.end())
    refuse("a watermark's scheme must be one of ", join(kWatermarkSchemeNames));
  return static_cast<WatermarkScheme>(found - kWatermarkSchemeNames.begin());
}

void Watermark::validate() const {
  if (static_cast<std::size_t>(scheme) >= kWatermarkSchemeNames.size()) parse_watermark_scheme("");
  if (context_width < 1 || context_width > kMaxContextWidth)
    refuse("a watermark's context_width must be in [1, ", kMaxContextWidth, "]");
  if (max_history.value_or(0) < -1) refuse("a watermark's max_history must be -1 or more");
  if (!(max_probability > 0 && max_probability <= 1))
    refuse("a watermark's max_probability must be in (0, 1]");
  if (scheme == WatermarkScheme::vllm) {
    if (second_key)
      refuse("the scheme 'vllm' takes no second_key: give alpha, and both keys come from the one");
    if (alpha && !(*alpha >= 0 && *alpha <= 1)) refuse("a watermark's alpha must be in [0, 1]");
  } else if (alpha) {
    if (!second_key) refuse("in the scheme 'sglang', a watermark's alpha needs a second_key");
    if (!(*alpha > 0 && *alpha < 1)) refuse("a watermark's alpha must be in (0, 1)");
  }
}

bool Watermark::completions_differ() const {
  return scheme == WatermarkScheme::vllm && alpha && *alpha > 0 && *alpha < 1;
}

void RunnerConfig::validate() const {
  check_range<LimitError>("vocab_size", vocab_size, 1, kMaxVocabSize);
  check_range<LimitError>("max_num_reqs", max_num_reqs, 1, kMaxRequests);
  check_range<LimitError>("max_model_len", max_model_len, 1, kMaxModelLen);
  check_range("memory_limit", memory_limit, 1, INT64_MAX);
  if (watermark) watermark->validate();
  check_token_ids("eos_token_ids", eos_token_ids, vocab_size);
  check_token_ids("think_start_ids", think_start_ids, vocab_size);
  check_token_ids("think_end_ids", think_end_ids, vocab_size);
  check_token_ids("think_closing_ids", think_closing_ids, vocab_size);
  if (think_start_ids.empty() != think_end_ids.empty() ||
      (think_end_ids.empty() && !think_closing_ids.empty())) {
    refuse("thinking markers need both think_start_ids and think_end_ids");
  }
  if (think_start_ids.empty()) return;
  const TokenIds& closing = think_closing_ids.empty() ? think_end_ids : think_closing_ids;
  const auto find = [&](const TokenIds& marker) {
    return std::search(closing.begin(), closing.end(), marker.begin(), marker.end());
  };
  if (closing.end() - find(think_end_ids) != std::ssize(think_end_ids)) {
    refuse("think_closing_ids must end with think_end_ids, and have them only there");
  }
  if (find(think_start_ids) != closing.end()) {
    refuse(
        "think_end_ids and think_closing_ids must not contain think_start_ids, which would start "
        "the thinking again");
  }
}

}  // namespace samedraw
