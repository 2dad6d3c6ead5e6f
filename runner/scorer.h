// The host's side of scoring: it checks a call, brings its inputs to the device and makes its jobs.
#pragma once

#include "samedraw/stateless.h"
#include "sampling/device/backend.h"

namespace samedraw {

class Scorer {
 public:
  // Each block of logits must have at least `columns` columns.
  Scorer(const RunnerConfig& config, std::span<const Logits> blocks, int columns,
         std::span<const std::int32_t> token_ids, const ScoreOptions& options, SavedRows saved);

  // The job for all rows and the whole vocabulary. `run` fills in its logits.
  [[nodiscard]] const ScoreJob& job() const { return job_; }
  // Reserves scratch memory for rows of up to `columns` columns.
  void reserve(int columns);
  // Runs `job()`, or a changed copy of it, on each block in turn.
  void run(ScoreJob job);
  [[nodiscard]] const Scores& scores() const { return scores_; }

 private:
  // Uploads `values`, unless they are on the device already.
  template <class T>
  const T* on_device(std::span<const T> values, bool is_there);

  std::span<const Logits> blocks_;
  Scores scores_;
  TrimGuard trim_;
  std::vector<Buffer> uploads_;
  ScoreJob job_{};
};

// `score`, which also saves what the gradient needs.
Scores score(const RunnerConfig& config, std::span<const Logits> blocks,
             std::span<const std::int32_t> token_ids, const ScoreOptions& options, SavedRows saved);

// Runs `job`, which describes all rows but not their logits, on each block in turn.
void score_gradient(const RunnerConfig& config, std::span<const Logits> blocks, GradientJob job);

}  // namespace samedraw
