// How a request is sampled when each rank has only a shard of its rows, and what the ranks send
// each other for it. First each offers its best tokens. Then, if need be, each sends sums over its
// shard.
#pragma once

#include <cstddef>

#include "sampling/jobs/slot.h"
#include "sampling/row/arithmetic.h"

namespace samedraw {

// The largest top-k whose tokens are sent as a list.
inline constexpr int kMostListed = 64;
// A token is on a row's frontier if its noisy score beats that of every token ahead of it in the
// order. On average fewer than ln(vocab_size) + 1 are.
inline constexpr int kFrontierRoom = 48;
// How many of a history's latest tokens the ranks compare at each step.
inline constexpr int kCheckedTokens = 256;

enum class ShardMethod : std::uint8_t {
  owner,     // one rank samples whole rows, and sends the results
  greedy,    // each shard's first token
  listed,    // each shard's first k tokens, to which any filter can then be applied
  frontier,  // each shard's frontier. Whatever prefix is kept, the last of these in it wins
};

// The start of an offer. "Reported" is the distribution that the request's `logprobs_mode` names.
struct alignas(8) OfferHead {
  // From `state_check`, or 0 for a row that was not read.
  std::uint32_t state_check;
  std::int32_t num_nans;
  float raw_top;
  float forced_logit;  // as reported, if the shard has the token that the request must give
  // Whether `min_tokens` spared the stop ids, since the shard has no other token.
  std::uint32_t only_stop_ids;
  std::uint32_t frontier_full;
};

// The start of a shard's sums.
struct SumsHead {
  Sums<DepthTerm> reported;
  Mass before_top_p;  // of the tokens that top-p chooses among
};

// There follows one of these for each token that may be the row's.
struct CandidateSums {
  Mass mass_ahead;
  std::uint32_t count_ahead;
  std::uint32_t rank;  // in the reported distribution
};

inline constexpr int kMostOfferBytes = 1216;
inline constexpr int kMostSumsBytes = sizeof(SumsHead) + kFrontierRoom * sizeof(CandidateSums);

struct ShardPlan {
  ShardMethod method = ShardMethod::owner;
  // Whether top-p or top-k cuts the frontier, so that the sums decide which token is drawn.
  bool cut = false;
  // Whether logprobs come from the sums, and not from the list.
  bool reports_sums = false;
  bool reports_raw = false;
  // Whether there are sums, and several teams may each take some of a shard's columns for them.
  bool splits_sums = false;
  // The lengths of an offer's arrays.
  int keys = 0;
  int top_n = 0;
  int named = 0;

  [[nodiscard]] SAMEDRAW_INLINE int raw_logits() const { return reports_raw ? keys : 0; }
  [[nodiscard]] SAMEDRAW_INLINE std::int64_t offer_bytes() const {
    return sizeof(OfferHead) + 8 * (std::int64_t{keys} + top_n + (raw_logits() + named + 1) / 2);
  }
  [[nodiscard]] SAMEDRAW_INLINE int sums_bytes() const {
    if (cut) return kMostSumsBytes;
    return reports_sums ? sizeof(SumsHead) + sizeof(CandidateSums) : 0;
  }
};

// A view of what one shard offers for a row. Keys are in order, and 0 fills their arrays.
struct ShardOffer {
  OfferHead* head;
  Key* keys;          // of the edited row
  Key* top;           // of the reported distribution
  float* raw_logits;  // of `keys`
  float* named;       // the reported logits of those named tokens that the shard has

  SAMEDRAW_INLINE ShardOffer(std::byte* start, const ShardPlan& plan)
      : head(reinterpret_cast<OfferHead*>(start)),
        keys(reinterpret_cast<Key*>(head + 1)),
        top(keys + plan.keys),
        raw_logits(reinterpret_cast<float*>(top + plan.top_n)),
        named(raw_logits + plan.raw_logits()) {}
};

struct ShardSums {
  SumsHead* head;
  CandidateSums* candidates;

  SAMEDRAW_INLINE explicit ShardSums(std::byte* start)
      : head(reinterpret_cast<SumsHead*>(start)),
        candidates(reinterpret_cast<CandidateSums*>(head + 1)) {}
};

ShardPlan shard_plan_for(const Slot& slot);

}  // namespace samedraw
