// For an engine in which one rank holds every rank's logits, and so samples for all of them.
#pragma once

#include "samedraw/dp/outputs.h"
#include "samedraw/runner.h"

namespace samedraw::dp {

// Empty for an idle row.
using OwnedReqId = std::optional<std::string>;

// The arguments of `Runner::add_request`.
struct NewRequest {
  std::string req_id;
  TokenIds prompt_token_ids;
  SamplingParams params;
  TokenIds output_token_ids = {};
};

// One rank's next step, and what has changed since its last.
struct RankStep {
  std::vector<OwnedReqId> req_ids = {};
  // Empty, or a list for each entry of `req_ids`.
  std::vector<TokenIds> draft_token_ids = {};
  std::vector<NewRequest> added = {};
  std::vector<std::string> removed = {};
  // Absent, or in host memory, with a row for each entry of `req_ids` and each draft.
  IntMatrix grammar_bitmask = {};
  // New requests that the caller itself has found to be bad, with the causes.
  RequestErrors refused = {};
};

struct MergedBatch {
  // For `Runner::step`: every rank's entries and padding, in rank order.
  std::vector<OwnedReqId> req_ids;
  std::vector<TokenIds> draft_token_ids;
  // For `scatter`.
  std::vector<std::vector<OwnedReqId>> req_ids_per_rank;
  // For `scatter` too: by rank, the requests that `OnError::fail` failed. Their rows are idle in
  // `req_ids`. A new request that fails and is not part of the step is added to the end of its
  // rank's list in `req_ids_per_rank`, so that the rank still gets its error.
  std::vector<RequestErrors> errors_per_rank = {};
  // The step's bitmask, row after row, in host memory. Empty if no rank masks a token.
  std::vector<std::int32_t> grammar_words = {};
  int words_per_row = 0;

  // `grammar_words` as a matrix. For a runner on a GPU, copy it there first.
  [[nodiscard]] IntMatrix grammar_bitmask() const {
    if (grammar_words.empty()) return {};
    return {grammar_words.data(), std::ssize(grammar_words) / words_per_row, words_per_row,
            words_per_row};
  }
};

// What happens if one request is bad: it cannot be added, a draft is outside the vocabulary, or its
// id is unknown or repeated.
enum class OnError : std::uint8_t {
  raise,  // every rank throws, and the runner is as it was
  fail,   // that request alone fails
};

// Applies every rank's removals, and then adds every rank's new requests, to the runner on `dst`.
// Only `dst` needs a runner, and only it gets the batch. With `stride`, idle rows pad each rank to
// that many rows. If a rank's call is bad as a whole, every rank throws and the runner is as it
// was. The other ranks do not always wait for `dst`, so they may throw its error at their next
// call.
std::optional<MergedBatch> gather_requests(Group& group, Runner* runner, const RankStep& step,
                                           std::optional<int> stride = {}, int dst = 0,
                                           OnError on_error = OnError::raise);

// A view of `req_ids` as `Runner::step` and `scatter` take them.
inline std::vector<ReqId> view(const std::vector<OwnedReqId>& req_ids) {
  return {req_ids.begin(), req_ids.end()};
}

}  // namespace samedraw::dp
