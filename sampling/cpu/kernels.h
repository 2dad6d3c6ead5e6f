// The boundary between the CPU backend and the code that is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "sampling/cpu/noise_tables.h"
#include "sampling/jobs/jobs.h"
#include "sampling/row/team.h"

namespace samedraw {

inline constexpr int kCpuListSize = 8192;
// Arrays of tile maxima are padded to a multiple of this.
inline constexpr int kTileGroup = 64;
inline constexpr int kMaxRowParts = 16;

struct ShardJob;

struct WeightedLevel {
  std::uint64_t level;
  std::uint64_t weight;
};

// One thread's memory, and what it may borrow.
struct Worker {
  Scratch scratch;
  float* raw_tile_max;
  WeightedLevel* levels;  // kCpuListSize
  NoiseTables::View noise;
  int first_id;  // of the rows, which is 0 unless they are shards
  // The logits that the thread will sample next, or null.
  const void* next_row;
  // Above 1 when other threads are idle: share(pool, n, work, task) runs work(task, i) for i < n.
  int idle_threads;
  void (*share)(const void* pool, int n, void (*work)(void* task, int i), void* task);
  const void* pool;
};

struct Kernels {
  void (*step)(const Worker&, const StepJob&, int index);
  void (*score)(const Worker&, const ScoreJob&, int index);
  void (*score_merge)(const Worker&, const ScoreMergeJob&, int index);
  void (*gradient)(const Worker&, const GradientJob&, int index);
  void (*shard)(const Worker&, const ShardJob&, int index);
  void (*append)(const Worker&, const AppendJob&, int index);
  void (*truncate)(const Worker&, const TruncateJob&, int index);
  void (*draft)(const Worker&, const DraftJob&, int index);
};

// Largest first. One copy serves every instruction set.
void sort_keys(Key* keys, int count);

// Those of the instruction set in use.
const Kernels& active_kernels();

}  // namespace samedraw
