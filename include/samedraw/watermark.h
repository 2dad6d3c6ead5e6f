// Gumbel-max watermarks, in vLLM's scheme and SGLang's. See docs/watermarks.md.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace samedraw {

enum class WatermarkScheme : std::uint8_t { vllm, sglang };
inline constexpr std::array<std::string_view, 2> kWatermarkSchemeNames = {"vllm", "sglang"};

// What a detector finds in a text.
struct Detection {
  // The sum of -ln(1 - u) over the tokens that were scored, weighted over vLLM's two keys.
  double score = 0;
  // How many were scored: one for each distinct context.
  int num_contexts = 0;
  // The chance that a text which owes nothing to the key scores as high.
  double p_value = 1;
};

// A secret key, and how it takes the seed's place in the draw. No error quotes any of its fields.
struct Watermark {
  std::uint64_t key = 0;
  WatermarkScheme scheme = WatermarkScheme::vllm;
  // How many of the last tokens the noise depends on.
  int context_width = 4;
  // A context that came up within this many positions gets the ordinary draw. 0 marks every one,
  // and -1 is no limit. By default, as in the scheme's engine: 8,192 for vLLM, and -1 for SGLang.
  std::optional<int> max_history = {};
  // Whether the prompt's contexts count as having come up.
  bool search_prompt = false;
  // Turns on SGLang's scheme of two keys.
  std::optional<std::uint64_t> second_key = {};
  // For vLLM, turns on its scheme of two keys, which both come from `key`, and is the chance of the
  // second. For SGLang it is the chance of the first, 0.5 by default.
  std::optional<double> alpha = {};
  // A row whose likeliest kept token is likelier than this gets the ordinary draw.
  double max_probability = 1;

  void validate() const;

  // Whether the seed has a part in marked draws, so that one prompt can have several completions.
  [[nodiscard]] bool completions_differ() const;

  // Scores a completion as the scheme's own detector does. The prompt is optional, and matters only
  // in SGLang's scheme, whose first contexts reach into it.
  [[nodiscard]] Detection detect(std::span<const std::int32_t> token_ids,
                                 std::span<const std::int32_t> prompt_token_ids = {}) const;
};

// "vllm" or "sglang".
WatermarkScheme parse_watermark_scheme(std::string_view name);

}  // namespace samedraw
