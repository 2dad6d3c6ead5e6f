#include "sampling/jobs/plan.h"

#include "sampling/jobs/scratch.h"

namespace samedraw {
namespace {

// Above this temperature, a filter other than top-k usually keeps thousands of tokens.
constexpr float kFlatTemperature = 2;

// Below this, finding top-p's cut costs less than the draws that it would reject.
constexpr double kLeastRejectingTopP = 0.4;

// How the filters use the row before any of them has dropped a token.
struct FilterUse {
  float summed_at = 0;  // the temperature at which one of them sums its mass, or 0
  bool entropy = false;
  bool narrowed = false;
  bool shortlisted = false;  // by top-k
  bool only_top_p = false;   // and nothing follows it
};

FilterUse use_by(const Filters& filters) {
  FilterUse use;
  float temperature = 1;
  const auto sum_mass = [&](bool entropy) {
    if (use.narrowed || use.summed_at != 0) return;
    use.summed_at = temperature;
    use.entropy = entropy;
  };
  for (const Stage stage : std::span(filters.order).first(filters.count)) {
    use.only_top_p = stage == Stage::top_p && !use.narrowed;
    if (stage == Stage::temperature) {
      if (filters.dynatemp_range > 0) sum_mass(true);
      temperature = filters.temperature;
      continue;
    }
    if (stage == Stage::top_k) use.shortlisted = filters.top_k <= kShortList;
    if (has_trait(stage, kSumsMass)) sum_mass(has_trait(stage, kSumsEntropy));
    use.narrowed = true;
  }
  return use;
}

bool has_independent_rows(const Slot& slot) {
  // The penalties' rule counts uncommitted drafts itself, but cannot move a window past them.
  const bool windowed = slot.has(Stage::penalties) && slot.penalties.window > 0;
  return !windowed && !slot.has_any(stages_with(kReadsHistory));
}

// Whether the watermark reads the probabilities of the kept tokens.
bool marks_by_probability(const Slot& slot) {
  return slot.watermark.width > 0 && slot.watermark.max_probability < 1;
}

bool can_reject(const Slot& slot, const Filters& filters, const FilterUse& use) {
  const ReportOptions& report = slot.report;
  const bool reads_kept =
      report.logprobs && (report.max_kept > 0 || report.mode == LogprobsMode::processed_logprobs ||
                          report.mode == LogprobsMode::processed_logits);
  return use.only_top_p && !reads_kept && !marks_by_probability(slot) && filters.top_p_decay == 1 &&
         filters.value(Stage::top_p) >= kLeastRejectingTopP;
}

// Whether the fast path has all that the request uses.
bool has_common_features(const Slot& slot, const Filters& filters) {
  return (filters.stages & ~stages_with(kOnFastPath)) == 0 &&
         !(filters.has(Stage::temperature) && filters.dynatemp_range > 0) &&
         !(filters.has(Stage::top_k) && (filters.top_k > kShortList || filters.keep_ties)) &&
         !needs_long_lists(slot.report);
}

Plan plan_with(const Slot& slot, const Filters& filters) {
  const FilterUse use = use_by(filters);
  const auto reports = [&](LogprobsMode mode) {
    return slot.report.logprobs && slot.report.mode == mode;
  };
  const bool flat = use.narrowed && !use.shortlisted && filters.temperature > kFlatTemperature;
  const bool wide = !filters.greedy && (!use.narrowed || flat);
  Plan plan{.edited_temperature = use.summed_at,
            .raw_total = reports(LogprobsMode::raw_logprobs) ||
                         (reports(LogprobsMode::raw_logits) && slot.report.entropy),
            .entropy = use.entropy || slot.report.entropy,
            .wide_draw = wide && slot.watermark.width == 0,
            .wide_marked_draw = wide && slot.watermark.width > 0 && !marks_by_probability(slot),
            .top_p_by_rejection = can_reject(slot, filters, use),
            .edits = slot.has_any(kEdits),
            .masked = slot.has(Stage::allowed_token_ids),
            .independent_rows = has_independent_rows(slot),
            .untracked = !slot.has_any(stages_with(kHasState)),
            .common = has_common_features(slot, filters) && !flat};
  const bool reports_whole_row = reports(LogprobsMode::tempered_logprobs) ||
                                 (reports(LogprobsMode::processed_logprobs) && !use.narrowed);
  if (reports_whole_row && plan.edited_temperature == 0)
    plan.edited_temperature = filters.greedy ? 1 : filters.temperature;
  const bool sums_anyway = reports_whole_row || filters.dynatemp_range > 0 ||
                           (plan.raw_total && plan.edited_temperature == 1);
  plan.estimated_total =
      plan.top_p_by_rejection && !sums_anyway && !slot.has_any(stages_with(kForcesToken));
  plan.edited_total = plan.edited_temperature != 0 && !plan.estimated_total;
  return plan;
}

}  // namespace

Plan plan_for(const Slot& slot) {
  Plan plan = plan_with(slot, slot.filters);
  if (!slot.has(Stage::thinking_params)) return plan;
  // The host cannot see whether a block is open, so it plans only what suits both sets of filters.
  const Plan thinking = plan_with(slot, slot.thinking_filters);
  const bool same_total = plan.edited_temperature == thinking.edited_temperature;
  plan.edited_total = plan.edited_total && thinking.edited_total && same_total;
  plan.estimated_total = plan.estimated_total && thinking.estimated_total && same_total;
  plan.entropy = plan.entropy || thinking.entropy;
  plan.wide_draw = plan.wide_draw || thinking.wide_draw;
  plan.wide_marked_draw = plan.wide_marked_draw || thinking.wide_marked_draw;
  plan.top_p_by_rejection = plan.top_p_by_rejection && thinking.top_p_by_rejection;
  plan.common = plan.common && thinking.common;
  return plan;
}

}  // namespace samedraw
