// What the table in samedraw/stages.h says of each stage, in forms that the pipeline can use.
#pragma once

#include "samedraw/stages.h"
#include "sampling/support/portable.h"

namespace samedraw {

enum StageTrait : std::uint8_t {
  // A control that looks at the history's tokens, so a request's drafts must be sampled in turn.
  kReadsHistory = 1,
  // It uses `Scratch::long_list` or `match_lengths`. Every edit gets the overlay's scratch memory
  // without a trait.
  kNeedsLongList = 2,
  // A filter that a GPU's fast path has. All edits are there.
  kOnFastPath = 4,
  // A filter that starts by summing the mass of what is kept, and one that wants the entropy too.
  kSumsMass = 8,
  kSumsEntropy = 16,
  // A control that keeps state, which `Request::after_tracking` updates for each new token. Without
  // this trait no backend makes that call.
  kHasState = 32,
  // A control that depends on how long the output is.
  kReadsLength = 64,
  // An edit that may mask all tokens but one, which a GPU's estimate of the mass cannot follow.
  kForcesToken = 128,
};

// A set of stages, with a bit for each.
using StageSet = std::uint32_t;
static_assert(kNumStages <= 32);

SAMEDRAW_INLINE constexpr StageSet set_of(Stage stage) { return 1U << static_cast<int>(stage); }

SAMEDRAW_INLINE constexpr StageSet stages_with(StageTrait trait) {
  StageSet stages = 0;
#define SAMEDRAW_ADD(name, on, value, traits) \
  stages |= ((traits) & trait) != 0 ? set_of(Stage::name) : 0;
  SAMEDRAW_STAGES(SAMEDRAW_ADD)
#undef SAMEDRAW_ADD
  return stages;
}

SAMEDRAW_INLINE constexpr bool has_trait(Stage stage, StageTrait trait) {
  return (stages_with(trait) & set_of(stage)) != 0;
}

inline constexpr StageSet kFilters = ~0U << kFirstFilter;
inline constexpr StageSet kEdits = ~kFilters & ~1U << static_cast<int>(Stage::raw);

// Selects a stage's rule among overloads, so that a stage with no rule does not compile.
template <Stage kStage>
struct Rule {};

// Calls visit(Rule<stage>{}) for each stage, in order.
template <class F>
SAMEDRAW_TEAM inline __attribute__((always_inline)) void for_each_stage(F visit) {
#define SAMEDRAW_VISIT(name, ...) visit(Rule<Stage::name>{});
  SAMEDRAW_STAGES(SAMEDRAW_VISIT)
#undef SAMEDRAW_VISIT
}

}  // namespace samedraw
