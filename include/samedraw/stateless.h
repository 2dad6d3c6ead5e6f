// Sampling and scoring without a runner.
#pragma once

#include "samedraw/limits.h"
#include "samedraw/runner.h"

namespace samedraw {

// Each vector is empty, or has an element per row of logits.
struct SampleOptions {
  std::vector<TokenIds> prompt_token_ids = {};
  std::vector<TokenIds> output_token_ids = {};
  // The position of each row's draw. By default it is len(prompt) + len(output) - 1.
  std::vector<std::uint32_t> positions = {};
  IntMatrix grammar_bitmask = {};
  std::optional<int> logprobs_width = {};
  // Rows that end with an error, as after `Runner::fail_request`, each with its message.
  std::map<int, std::string> failed_rows = {};
};

// One step of new requests named "0", "1" and so on. `params` has one element, or one per row. A
// row with a seed, its own or `config`'s, needs its position or its history. A position alone is
// refused if a control needs the history. `config.max_num_reqs` is not used.
//
// If one seeded element serves all rows, the first row at each position keeps the seed, and the
// i-th after it gets `derive_seed(seed, i)`.
Output sample(RunnerConfig config, const Logits& logits,
              std::span<const SamplingParams* const> params, const SampleOptions& options = {});

// Which of a call's arrays are in the device's memory already. The host does not read those, so it
// does not wait for them, and a row with a bad id or temperature in one gets NaN, not an error.
struct OnDevice {
  bool token_ids = false;
  bool temperatures = false;  // then there is one per token
  bool kept_sets = false;
  bool own_named_ids = false;
};

// Which tokens the entropy covers in a row that has a kept set.
enum class EntropyOver : std::uint8_t { kept, vocabulary };

struct ScoreOptions {
  // Empty, one for all tokens, or one per token. As in sampling, a value below 1e-5 stands for 1.
  std::span<const double> temperatures = {};
  int top_n = 0;
  // Tokens to report in every row. Padding, which is -1, and the rows of ignored tokens give 0.
  TokenIds named_token_ids = {};
  // With offsets, token i is scored within kept_token_ids[kept_offsets[i] .. kept_offsets[i + 1]),
  // where -1 is padding. A token whose range holds no id is scored over the whole vocabulary.
  std::span<const std::int32_t> kept_token_ids = {};
  std::span<const std::int64_t> kept_offsets = {};
  // Reports logits in place of logprobs.
  bool raw_logits = false;
  OnDevice on_device = {};
  // In place of `named_token_ids`: the same number of ids for each token in turn.
  std::span<const std::int32_t> own_named_ids = {};
  EntropyOver entropy_over = EntropyOver::kept;
  // For kept sets that do not lie end to end: where each ends. `kept_offsets` then has only the
  // starts.
  std::span<const std::int64_t> kept_ends = {};
};

// The logprob, rank and entropy of a given token in each row, with the bits that sampling reports.
// The rows may come in several blocks. Of `config`, the vocabulary, device, stream, threads,
// allocator and `on_nan` are used. Under `OnNan::fail`, a row that has a NaN scores NaN.
Scores score(const RunnerConfig& config, std::span<const Logits> blocks,
             std::span<const std::int32_t> token_ids, const ScoreOptions& options = {});

}  // namespace samedraw
