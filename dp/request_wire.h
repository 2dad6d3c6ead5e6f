// Requests and their parameters as bytes, for ranks of the same version.
#pragma once

#include "runner/outputs/wire.h"
#include "samedraw/dp/merged_batch.h"

namespace samedraw::dp {

// Of logits processors it writes only how many there are, and `read_params` refuses any.
void write_params(Writer& writer, const SamplingParams& params);
// The values are not yet validated.
SamplingParams read_params(Reader& reader);

// A rank's step on the rank that samples. Of its bitmask only the rows that mask a token are kept.
struct ReceivedStep : RankStep {
  std::size_t words_per_row = 0;
  std::map<std::size_t, std::vector<std::int32_t>> masks;  // by row

  ReceivedStep() = default;
  explicit ReceivedStep(const RankStep& step);
};

void write_step(Writer& writer, const ReceivedStep& step);
ReceivedStep read_step(Reader& reader);

}  // namespace samedraw::dp
