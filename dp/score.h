// `dp::score`, with what its gradient needs.
#pragma once

#include "samedraw/dp/score.h"
#include "sampling/jobs/score_jobs.h"

namespace samedraw::dp {

struct ShardScores {
  Scores scores;
  int first_id;  // of this rank's first column
};

ShardScores score(Group& group, RunnerConfig config, std::span<const Logits> blocks, int columns,
                  std::span<const std::int32_t> token_ids, const ScoreOptions& options,
                  SavedRows saved);

}  // namespace samedraw::dp
