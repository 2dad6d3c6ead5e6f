// The jobs that score given tokens and differentiate those scores. Every pointer is to the
// backend's memory.
#pragma once

#include <cstdint>

#include "samedraw/logits.h"
#include "samedraw/results.h"
#include "sampling/jobs/slot.h"
#include "sampling/row/arithmetic.h"

namespace samedraw {

// The tokens that each row is renormalised over, among which -1 is padding. A row whose range holds
// no token has no set, and keeps the whole vocabulary.
struct KeptIds {
  const std::int32_t* ids;
  const std::int64_t* starts;  // null if no row has a set
  const std::int64_t* ends;
  std::int64_t size;  // of `ids`

  [[nodiscard]] SAMEDRAW_INLINE bool given() const { return starts != nullptr; }
  [[nodiscard]] SAMEDRAW_INLINE bool is_inside(int row) const {
    return starts[row] >= 0 && starts[row] <= ends[row] && ends[row] <= size &&
           ends[row] - starts[row] <= INT32_MAX;
  }
  [[nodiscard]] SAMEDRAW_INLINE IdSpan of(int row) const {
    if (!is_inside(row)) return {};
    return {ids + starts[row], static_cast<std::size_t>(ends[row] - starts[row])};
  }
};

// The tokens that each row reports beside its own. A negative id is padding.
struct NamedIds {
  const std::int32_t* ids;
  int stride;  // 0 if all rows name the same tokens
  float padding_value;

  [[nodiscard]] SAMEDRAW_INLINE const std::int32_t* of(int row) const {
    return ids + std::int64_t{row} * stride;
  }
};

// All that the gradient needs to know of a softmax, beside its logits.
struct SavedSoftmax {
  Scale scale{};
  float per_mass = 0;  // 1 / (total mass * temperature); 0 if it has no gradient, NaN if it failed
  float mean_depth = 0;
};

// What each row saves for its gradient.
struct RowStats {
  SavedSoftmax softmax{};   // that gave the logprobs
  std::int32_t token = -1;  // -1 if its value is -inf
};

// What each row also saves in a call that has kept sets.
struct SetStats {
  SavedSoftmax vocabulary{};  // filled in if the row has a set, and the entropy is the vocabulary's
  std::int32_t has_set = 0;
};

// Arrays with an element for each row. Both are null if no gradient will be asked for.
struct SavedRows {
  RowStats* rows = nullptr;
  SetStats* sets = nullptr;
};

// What a shard of the vocabulary tells the others of a row, after its first pass.
struct ScoredTop {
  float top;
  float logit;  // the scored token's, or -inf
  // Every shard must have been given the same.
  std::int32_t token;
  float temperature;

  // With `ScoreJob::vocabulary_entropy`, the top of all the shard's tokens follows the struct.
  SAMEDRAW_INLINE static std::int64_t bytes(bool vocabulary_entropy) {
    return std::int64_t{sizeof(ScoredTop)} + (vocabulary_entropy ? 4 : 0);
  }
  SAMEDRAW_INLINE float& vocabulary_top() { return *reinterpret_cast<float*>(this + 1); }
};

// The same after its second pass. The arrays follow the struct in memory.
struct ScoredSums {
  Sums<DepthTerm> sums;
  std::int32_t rank;  // how many of its tokens are as high as the scored one
  std::int32_t first_id;
  std::int32_t size;
  std::int32_t unused;

  SAMEDRAW_INLINE static std::int64_t bytes(const ReportOptions& report, bool vocabulary_entropy) {
    return std::int64_t{sizeof(ScoredSums)} + (vocabulary_entropy ? 16 : 0) +
           8 * (std::int64_t{report.top_n} + (report.num_named + 1) / 2);
  }
  // Its top n, or all its tokens if it has fewer, by their ids within the shard.
  SAMEDRAW_INLINE std::int32_t* top_ids() { return reinterpret_cast<std::int32_t*>(this + 1); }
  SAMEDRAW_INLINE float* top_logits(int top_n) {
    return reinterpret_cast<float*>(top_ids() + top_n);
  }
  SAMEDRAW_INLINE float* named_logits(int top_n) { return top_logits(top_n) + top_n; }
  // With `ScoreJob::vocabulary_entropy`, the sums over all the shard's tokens come last.
  SAMEDRAW_INLINE Sums<DepthTerm>& vocabulary_sums(const ReportOptions& report) {
    return *reinterpret_cast<Sums<DepthTerm>*>(reinterpret_cast<std::byte*>(this) +
                                               bytes(report, false));
  }
};

// A record for each row from each of `shards` shards.
template <class Record>
struct ShardRecords {
  std::byte* data;
  std::int64_t row_bytes;
  std::int64_t shard_bytes;
  int shards;

  [[nodiscard]] SAMEDRAW_INLINE Record& at(int row, int shard = 0) const {
    return *reinterpret_cast<Record*>(data + shard * shard_bytes + row * row_bytes);
  }
};

// Scoring from shards of the vocabulary takes two passes, each followed by an all-gather of the
// records that it wrote, and then a `ScoreMergeJob`.
enum class ScorePass : std::uint8_t { whole_rows, shard_tops, shard_sums };

// Reports the logprobs of given tokens, one for each row, and samples nothing.
struct ScoreJob {
  int vocab_size;  // how many columns of `logits` are read
  Logits logits;
  const std::int32_t* token_ids;  // a row with a negative one reports nothing
  const double* temperatures;     // by row; null is 1
  ReportOptions report;
  NamedIds named;
  KeptIds kept;
  Table table;
  Place place;  // of the first row
  SavedRows saved;
  // Whether a row that has a kept set reports the entropy of all its tokens.
  bool vocabulary_entropy;
  // Whether a NaN logit reads as -inf. Otherwise its row reports NaN.
  bool masks_nans;
  // Whether the host has not seen the ids and temperatures. A row with a bad one then reports NaN.
  bool unchecked;

  ScorePass pass;
  int first_id;  // of the first column
  int whole_vocab_size;
  ShardRecords<ScoredTop> tops;
  ShardRecords<ScoredSums> sums;
};

// Reports each row from all shards' records. It reads no logits.
struct ScoreMergeJob {
  int num_entries;
  ScoreJob score;
};

// The gradient of a loss with respect to some columns of scored logits.
struct GradientJob {
  Logits logits;
  int first_id;  // of the first column
  int size;      // how many columns are tokens
  int columns;   // how many there are. Those that are not tokens get 0.
  void* out;     // `columns` adjacent values for each row in turn, of the logits' type
  SavedRows saved;
  KeptIds kept;
  bool raw_logits;
  bool vocabulary_entropy;
  // The loss's gradients with respect to each row's results. Null is 0.
  const float* by_logprob;
  const float* by_entropy;
  // The same for the values of `num_others` more tokens in each row, which are sorted by id, and
  // each row's sum of those.
  int num_others;
  const std::int32_t* other_ids;
  const float* by_others;
  const float* by_others_total;
};

}  // namespace samedraw
