#include "runner/checks.h"

#include <algorithm>
#include <charconv>

#include "runner/requests/controls.h"
#include "samedraw/limits.h"
#include "sampling/row/row.h"
#include "sampling/support/refuse.h"

namespace samedraw {

std::string exact_text(double x) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), x).ptr};
}

void check_token_ids(std::string_view name, std::span<const std::int32_t> ids, int vocab_size,
                     std::optional<int> filler) {
  for (const std::int32_t id : ids) {
    if ((id >= 0 && id < vocab_size) || id == filler) continue;
    refuse(name, " has token id ", id, ", but ids must be in [0, ", vocab_size, ")",
           filler ? concat(" or ", *filler) : "");
  }
}

void refuse_unknown(std::string_view req_id) {
  refuse("unknown request '", req_id, "': it was never added, or was removed");
}

void check_new(std::string_view req_id, bool present, int size, const RunnerConfig& config) {
  if (present) refuse("request '", req_id, "' was already added");
  if (size >= config.max_num_reqs) {
    refuse<RunnerFullError>("cannot add request '", req_id,
                            "': the runner is full, with max_num_reqs = ", config.max_num_reqs);
  }
}

void check_request(const RunnerConfig& config, std::size_t prompt_length,
                   const SamplingParams& params, std::span<const std::int32_t> output) {
  params.validate(config.vocab_size);
  check_token_ids("output_token_ids", output, config.vocab_size);
  if (prompt_length + output.size() > static_cast<std::size_t>(config.max_model_len)) {
    refuse<LimitError>("the prompt and output have ", prompt_length + output.size(),
                       " tokens, but max_model_len is ", config.max_model_len);
  }
  const auto needs_markers = [&](bool is_set, const char* name) {
    if (is_set && config.think_start_ids.empty())
      refuse<ParameterError>(name, " needs a runner with think_start_ids and think_end_ids");
  };
  needs_markers(params.thinking_token_budget.has_value(), "thinking_token_budget");
  needs_markers(params.thinking_params.has_value(), "thinking_params");
  needs_markers(ends_thinking_at_loop(params), "repetition_detection's end_thinking");
  if (params.exponential_decay_length_penalty && config.eos_token_ids.empty() &&
      params.stop_token_ids.empty()) {
    refuse<ParameterError>(
        "exponential_decay_length_penalty needs stop_token_ids, or a runner with eos_token_ids");
  }
  if (params.completion_index > 0 && config.watermark && is_marked(params, config) &&
      !config.watermark->completions_differ()) {
    refuse<ParameterError>(
        "n is above 1, but under this watermark all completions of a prompt would be equal: give "
        "them watermark=False, or use the scheme 'vllm' with an alpha");
  }
}

void check_count(const char* name, std::size_t count, std::int64_t rows) {
  if (std::cmp_not_equal(count, rows))
    refuse(name, " has ", count, " entries, but logits has ", rows, " rows");
}

void check_logits(const Logits& logits, int vocab_size) {
  check_range("the number of rows of logits", logits.rows, 0, INT32_MAX);
  if (logits.rows > 0 && logits.data == nullptr)
    refuse("logits has ", logits.rows, " rows but no data");
  if (logits.rows > 1 && logits.stride != 0 && std::abs(logits.stride) < vocab_size) {
    refuse("logits has a row stride of ", logits.stride, ", which is less than the vocabulary's ",
           vocab_size);
  }
}

void check_has_data(const char* name, const IntMatrix& matrix) {
  if (matrix.data == nullptr && matrix.rows > 0 && matrix.columns > 0)
    refuse(name, " has ", matrix.rows, " rows but no data");
}

void check_is_packed(std::string_view name, std::int64_t columns, int vocab_size) {
  // A tiny vocabulary's bitmask can be that wide by padding alone.
  if (columns < vocab_size || words_for(vocab_size) == 1) return;
  refuse(name, " has ", columns, " columns, enough for one a token, but must be packed: 32 tokens ",
         "in each of ", words_for(vocab_size), " words");
}

void check_bitmask(const IntMatrix& grammar, std::int64_t rows, int vocab_size) {
  const int words = words_for(vocab_size);
  if ((grammar.data != nullptr || grammar.rows > 0 || grammar.columns > 0) &&
      (grammar.rows != rows || grammar.columns < words)) {
    refuse("grammar_bitmask has shape [", grammar.rows, ", ", grammar.columns, "], but must have ",
           rows, " rows of at least ", words, " words");
  }
  check_is_packed("grammar_bitmask", grammar.columns, vocab_size);
  check_has_data("grammar_bitmask", grammar);
}

std::vector<int> checked_draft_counts(const std::vector<ReqId>& req_ids,
                                      const PrepareOptions& options,
                                      std::optional<int> vocab_size) {
  const bool listed = !options.draft_token_ids.empty();
  if (listed && !options.num_drafts.empty())
    refuse("num_drafts goes with drafts in a tensor, not with drafts in lists");
  std::vector<int> counts(std::max(options.draft_token_ids.size(), options.num_drafts.size()));
  if (!counts.empty() && counts.size() != req_ids.size())
    refuse("drafts are given for ", counts.size(), " requests, but req_ids has ", req_ids.size());
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const std::int64_t count =
        listed ? std::ssize(options.draft_token_ids[i]) : options.num_drafts[i];
    check_range<LimitError>("a request's number of drafts", count, 0, kMaxDrafts);
    if (count > 0 && !req_ids[i])
      refuse("entry ", i, " of req_ids is an idle row, which cannot have drafts");
    if (listed && vocab_size)
      check_token_ids("draft_token_ids", options.draft_token_ids[i], *vocab_size);
    counts[i] = static_cast<int>(count);
  }
  return counts;
}

}  // namespace samedraw
