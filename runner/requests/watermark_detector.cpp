// Looks for a watermark in a text.
#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "runner/requests/watermark_keys.h"
#include "samedraw/limits.h"
#include "samedraw/watermark.h"
#include "sampling/rules/watermark.h"
#include "sampling/support/float_mode.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// SGLang marks only this many of a request's contexts, so the rest would dilute its texts' scores.
constexpr std::size_t kSglangContexts = 4096;

// The chance that a Gamma(shape, 1) variable is at least `x`.
double gamma_tail(double shape, double x) {
  if (shape == 0 || x <= 0) return 1;
  constexpr double kPrecision = 1e-16;
  int sign = 0;
  const double factor = std::exp(shape * std::log(x) - x - lgamma_r(shape, &sign));
  if (x < shape + 1) {  // The power series of the other tail.
    double sum = 1 / shape;
    double addend = sum;
    for (int k = 1; addend > sum * kPrecision; ++k) sum += addend *= x / (shape + k);
    return std::max(1 - factor * sum, 0.0);
  }
  // Legendre's continued fraction, from a depth at which it has converged.
  double rest = 0;
  for (int k = 200 + static_cast<int>(10 * std::sqrt(shape)); k > 0; --k)
    rest = k * (shape - k) / (x + 2 * k + 1 - shape + rest);
  return factor / (x + 1 - shape + rest);
}

void check_ids(const char* name, IdSpan ids) {
  check_range<LimitError>(concat("the length of ", name).c_str(), ids.size(), 0, kMaxModelLen);
  for (const std::int32_t id : ids) {
    if (id < 0) refuse(name, " has token id ", id, ", but ids must be 0 or more");
  }
}

}  // namespace

Detection Watermark::detect(IdSpan token_ids, IdSpan prompt_token_ids) const {
  validate();
  check_ids("token_ids", token_ids);
  const StandardFloatMode mode;
  // The first tokens' contexts start before the text: in padding for vLLM, and in the prompt for
  // SGLang. `ids` has that start, and then the text.
  const bool padded = scheme == WatermarkScheme::vllm;
  const IdSpan tail =
      prompt_token_ids.last(std::min<std::size_t>(prompt_token_ids.size(), context_width));
  std::vector<std::int32_t> ids(tail.begin(), tail.end());
  if (padded) ids.assign(context_width, -1);
  const int first = ids.empty() ? context_width : size_of(ids);
  ids.insert(ids.end(), token_ids.begin(), token_ids.end());

  const auto comes_before = [](IdSpan a, IdSpan b) {
    return std::ranges::lexicographical_compare(a, b);
  };
  std::set<IdSpan, decltype(comes_before)> seen;
  const WatermarkKeys keys = keys_of(*this);
  // A detector of vLLM's scheme cannot know which key the seed chose, so it weighs both.
  const double second = padded ? alpha.value_or(0) : 0;
  double score = 0;
  for (int at = first; at < size_of(ids) && (padded || seen.size() < kSglangContexts); ++at) {
    const IdSpan context = IdSpan(ids).first(at).last(std::min(at, context_width));
    if (!seen.insert(context).second) continue;
    const auto score_under = [&](std::uint64_t vllm_key) {
      return with_keyed_noise(
          keys, vllm_key, size_of(context), [&](int i) { return context[i]; },
          [&]<class N>(const N& noise) { return -std::log1p(-N::variate(noise.hash(ids[at]))); });
    };
    score += (1 - second) * score_under(keys.first);
    if (second > 0) score += second * score_under(keys.second);
  }
  const auto count = static_cast<int>(seen.size());
  // The weighted sum is approximated by a Gamma variable with the same mean and variance.
  const double variance = (1 - second) * (1 - second) + second * second;
  return {score, count, gamma_tail(count / variance, score / variance)};
}

}  // namespace samedraw
