#include "samedraw/stateless.h"

#include <algorithm>
#include <unordered_map>

#include "runner/checks.h"
#include "runner/outputs/manifest.h"
#include "runner/requests/controls.h"
#include "samedraw/limits.h"
#include "samedraw/seeds.h"
#include "sampling/jobs/slot.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// Refuses a row whose result depends on a part of its history that the call does not give.
void check_history(const RunnerConfig& config, const SamplingParams& params,
                   const SampleOptions& options, std::int64_t row) {
  const bool has_prompt = !options.prompt_token_ids.empty();
  const bool has_output = !options.output_token_ids.empty();
  const bool has_position = !options.positions.empty();
  if ((params.seeded() || config.seed) && draws(params) &&
      !(has_position || has_prompt || has_output)) {
    refuse("row ", row,
           " has a seed, so it needs positions or its prompt_token_ids and output_token_ids; "
           "without them every step would draw alike");
  }
  if (!has_output && is_marked(params, config)) {
    refuse("row ", row,
           " has a watermark, so it needs its output_token_ids, even if they are empty");
  }
  if (!has_position || (has_prompt && has_output)) return;
  const std::size_t given = (has_prompt ? options.prompt_token_ids[row].size() : 0) +
                            (has_output ? options.output_token_ids[row].size() : 0);
  if (options.positions[row] + std::size_t{1} == given) return;
  const std::string_view control =
      has_output ? control_with_prompt(params, config) : control_with_history(params, config);
  if (!control.empty()) {
    refuse("row ", row, " has ", control, ", so a position is not enough: it needs its ",
           has_output ? "prompt_token_ids" : "output_token_ids");
  }
}

}  // namespace

Output sample(RunnerConfig config, const Logits& logits,
              std::span<const SamplingParams* const> params, const SampleOptions& options) {
  const std::int64_t rows = logits.rows;
  check_range<LimitError>("the number of rows of logits", rows, 0, kMaxRequests);
  if (params.size() != 1) check_count("params", params.size(), rows);
  for (const auto& [name, count] : {std::pair("prompt_token_ids", options.prompt_token_ids.size()),
                                    std::pair("output_token_ids", options.output_token_ids.size()),
                                    std::pair("positions", options.positions.size())}) {
    if (count > 0) check_count(name, count, rows);
  }
  config.max_num_reqs = std::max(static_cast<int>(rows), 1);
  Runner runner(std::move(config));
  std::vector<std::string> ids(rows);
  std::unordered_map<std::uint32_t, int> rows_at;  // how many rows so far are at each position
  for (std::int64_t row = 0; row < rows; ++row) {
    const SamplingParams& own = *params[params.size() == 1 ? 0 : row];
    const IdSpan prompt =
        options.prompt_token_ids.empty() ? IdSpan{} : options.prompt_token_ids[row];
    const IdSpan output =
        options.output_token_ids.empty() ? IdSpan{} : options.output_token_ids[row];
    const auto position =
        options.positions.empty() ? std::nullopt : std::optional(options.positions[row]);
    check_history(runner.config(), own, options, row);
    ids[row] = std::to_string(row);
    // Under one seed for the whole call, rows at one position would all draw alike.
    const auto at =
        position.value_or(static_cast<std::uint32_t>(prompt.size() + output.size() - 1));
    const int earlier = params.size() == 1 && own.seeded() ? rows_at[at]++ : 0;
    if (earlier == 0) {
      runner.add_request(ids[row], prompt, own, output, position);
    } else {
      SamplingParams spread = own;
      spread.seed = derive_seed(own.seed.value_or(0), earlier);
      runner.add_request(ids[row], prompt, spread, output, position);
    }
  }
  for (const auto& [row, message] : options.failed_rows) {
    check_range("each of failed_rows", row, 0, rows - 1);
    runner.fail_request(ids[row], message);
  }
  Output output = runner.step({ids.begin(), ids.end()}, logits,
                              {.grammar_bitmask = options.grammar_bitmask, .commit = false},
                              {.logprobs_width = options.logprobs_width});
  auto manifest = std::make_shared<Manifest>(*output.manifest);
  manifest->stateless = true;
  output.manifest = std::move(manifest);
  return output;
}

}  // namespace samedraw
