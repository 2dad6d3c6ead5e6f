// A step's results as plain data on the host.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "samedraw/params.h"

namespace samedraw {

using ScoredTokens = std::vector<std::pair<std::int32_t, float>>;

// What a request asked to know about one token. Values are logits in the two logits modes.
struct TokenLogprobs {
  std::int32_t token_id = 0;
  float logprob = 0;
  std::int32_t rank = 0;  // how many tokens are at least as high
  ScoredTokens top;       // best first, without those at -inf
  ScoredTokens named;
  std::optional<float> entropy;
  std::optional<TokenIds> kept_token_ids;  // best first; more than 4,096 may be in order of id
  bool kept_overflow = false;

  bool operator==(const TokenLogprobs&) const = default;
};

// The kept sets of all of a step's rows. Row r's is token_ids[offsets[r] .. offsets[r + 1]).
struct KeptLists {
  TokenIds token_ids;
  std::vector<std::int64_t> offsets = {0};
  std::vector<bool> overflow;  // whether the set was cut at `max_kept_tokens`
};

// Each vector has an element per request. Idle rows are left out.
struct Lists {
  std::vector<std::string> req_ids;
  std::vector<TokenIds> sampled_token_ids;
  std::vector<std::optional<std::vector<TokenLogprobs>>> logprobs;
  std::vector<FinishReason> finish_reasons;
  std::vector<int> num_nans;
  std::map<std::string, std::string> errors;
  // An element per prompt token, in the step that gives the request's first token.
  std::map<std::string, std::vector<std::optional<TokenLogprobs>>> prompt_logprobs;

  bool operator==(const Lists&) const = default;
};

}  // namespace samedraw
