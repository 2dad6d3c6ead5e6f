// A step that all ranks take together, each on its own copy of every request. It is three jobs,
// with an exchange of messages after each of the first two.
#pragma once

#include "sampling/jobs/jobs.h"
#include "sampling/jobs/shard_plan.h"

namespace samedraw {

enum class ShardPhase : std::uint8_t {
  offer,   // writes the first message
  sum,     // reads all ranks' first messages, and writes the second
  finish,  // reads all ranks' second messages, writes the output and commits
};

// The start of a message. Ranks that have made the same calls send the same one.
struct MessageHead {
  std::uint64_t calls;      // a digest of them, which the host uploads
  std::uint64_t arguments;  // `ShardJob::arguments`, which a graph's replays send too
};

static_assert(kMostOfferBytes + kMostSumsBytes + 2 * sizeof(MessageHead) <= 2048,
              "a row sends each rank at most 2 KiB");

// What an owner sends for a row ahead of its results: the size of a `Choice`.
inline constexpr int kChoiceBytes = 12;
// `ShardJob::tile_stride` is a multiple of this, since the CPU reads the maxima in such groups.
inline constexpr int kTileStrideUnit = 64;

// What a step adds to an `Entry`.
struct ShardEntry {
  ShardPlan plan;
  // Where its first row's part is in a message. Its other rows' parts follow.
  std::int64_t first_at;
  std::int64_t second_at;
  // For `ShardMethod::owner`: who samples it, its place in that rank's own output, and the size of
  // a row's results.
  int owner;
  int own_index;
  Place own_place;
  std::int64_t result_bytes;
  // For that method too: where every rank's second message has its `state_check` of the request.
  std::int64_t check_at = 0;
};

// What the offers decide about a row. It is the same on every rank.
struct Decision {
  Fault fault;
  int num_nans;
  // The tokens that may be the row's, with their logits as reported. The first that top-p and
  // top-k keep is drawn, and the last is always kept.
  int count;
  std::array<Key, kFrontierRoom> candidates;
  // The rest is set only for a row that has sums.
  std::array<float, kFrontierRoom> logits;
  double top_p;  // 1 if there is none
  Scale reported_scale;
  Band reported_band;
};

// One of the two exchanges.
struct Messages {
  std::byte* sent;
  std::byte* received;
  const std::int64_t* starts;  // by rank, in `received`

  [[nodiscard]] SAMEDRAW_INLINE std::byte* from(int rank) const { return received + starts[rank]; }
};

struct ShardJob {
  // Its logits are this rank's shard. Before the last phase its mode is `StepMode::edit`.
  StepJob step;
  ShardPhase phase;
  const ShardEntry* entries;
  int rank;
  int ranks;
  int columns;              // rank r's shard starts at token r * columns
  std::uint64_t arguments;  // a digest of those that the ranks must agree on
  Messages first;
  Messages second;
  bool sends_second;
  // By row of logits, from one phase to the next.
  float* tile_max;
  int tile_stride;
  Decision* decisions;
  // The step in which this rank samples the requests that it owns, between the first two phases.
  // Its drafts have a column for each token but one of `own_outcomes`.
  std::int32_t* own_drafts;
  Outcomes own_outcomes;
  Table own_table;

  // A shard that is all padding starts at the vocabulary's end.
  [[nodiscard]] SAMEDRAW_INLINE int first_id(int of_rank) const {
    return static_cast<int>(
        lesser<std::int64_t>(std::int64_t{of_rank} * columns, step.slots.vocab_size));
  }
  [[nodiscard]] SAMEDRAW_INLINE int width() const { return first_id(rank + 1) - first_id(rank); }
};

}  // namespace samedraw
