#include "runner/requests/footprint.h"

#include "samedraw/limits.h"
#include "sampling/support/refuse.h"

namespace samedraw {

PromptReport::PromptReport(const SamplingParams& params, int prompt_length, int vocab_size)
    : options(report_options_for(params.prompt_logprobs, params.prompt_logprob_token_ids.everywhere,
                                 vocab_size)),
      first_token(static_cast<int>(
          std::min<Int>(std::max<Int>(params.prompt_logprob_start, 1), prompt_length))) {
  const bool logits = params.logprobs_mode == LogprobsMode::raw_logits ||
                      params.logprobs_mode == LogprobsMode::processed_logits;
  options.mode = logits ? LogprobsMode::raw_logits : LogprobsMode::raw_logprobs;
  const int places = prompt_length - first_token;
  if (const TokenLists& lists = params.prompt_logprob_token_ids.by_place; !lists.empty()) {
    if (std::ssize(lists) != places) {
      refuse<ParameterError>("prompt_logprob_token_ids has ", lists.size(),
                             " lists, but the prompt has ", places, " scored tokens, from token ",
                             first_token, " on");
    }
    for (const TokenIds& ids : lists) named_stride = std::max(named_stride, size_of(ids));
    options.logprobs = true;
    options.num_named = named_stride;
  }
  shape = TableShape::uniform(places, options, vocab_size);
}

TokenIds PromptReport::named_ids(const SamplingParams& params) const {
  TokenIds all = params.prompt_logprob_token_ids.everywhere;
  all.reserve(num_named_ids());
  for (const TokenIds& ids : params.prompt_logprob_token_ids.by_place) {
    all.insert(all.end(), ids.begin(), ids.end());
    all.insert(all.end(), named_stride - ids.size(), kAbsentToken);
  }
  return all;
}

int longest_history(const RunnerConfig& config, const SlotBuilder& builder,
                    const PromptReport& prompt, int length) {
  const Slot& slot = builder.slot();
  const auto history_bytes = [&](int capacity) {
    return 4 * HistoryShape(slot, capacity, config.vocab_size).cells();
  };
  // Logits processors are given a copy of the prompt.
  const std::size_t arrays = 4 * (builder.arrays().size() + prompt.num_named_ids() +
                                  (slot.has(Stage::logits_processors) ? slot.prompt_length : 0));
  const std::size_t row = TableShape::uniform(1, slot.report, config.vocab_size).bytes();
  const std::size_t fixed = arrays + prompt.shape.bytes() + row;
  const auto fits = [&](int capacity) {
    return fixed + history_bytes(capacity) <= config.memory_limit;
  };
  if (!fits(length)) {
    refuse<LimitError>("the request needs ", fixed + history_bytes(length),
                       " bytes, but memory_limit is ", config.memory_limit, ": ",
                       prompt.shape.bytes(), " for prompt_logprobs, ", row,
                       " for each token's logprobs, ", history_bytes(length),
                       " for its history and ", arrays, " for its parameters");
  }
  if (fits(config.max_model_len)) return config.max_model_len;
  int longest = length;  // A binary search.
  for (int step = kMaxModelLen; step > 0; step /= 2) longest += fits(longest + step) ? step : 0;
  return longest;
}

}  // namespace samedraw
