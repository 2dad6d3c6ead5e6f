// Brings the scores of a chunk of a prompt from the rank that computed them to the copies of the
// request on the others.
#pragma once

#include "runner/outputs/packing.h"
#include "samedraw/runner.h"

namespace samedraw::dp {

// Copies the scores that `Runner::score_prompt` has just written for `rows` rows from `start`.
// `backend` is the group's.
Payload pack_prompt_scores(Runner& runner, Backend& backend, std::string_view req_id, int start,
                           std::int64_t rows);
// Writes them to the same place in this rank's copy of the request.
void unpack_prompt_scores(Runner& runner, std::string_view req_id, int start,
                          const Payload& payload);

}  // namespace samedraw::dp
