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
  return !windowed && !slot.has_any(stages_with(kReadsHistory)) && slot.filters.top_p_reset_id < 0;
}

bool is_untracked(const Slot& slot) {
  return !slot.has(Stage::penalties) && slot.dry.window == 0 && slot.ngram.size == 0 &&
         slot.stopping.max_pattern_size == 0 && slot.thinking.start.empty() &&
         slot.filters.top_p_reset_id < 0;
}

bool can_reject(const Slot& slot, const FilterUse& use) {
  const ReportOptions& report = slot.report;
  const bool reads_kept =
      report.logprobs && (report.max_kept > 0 || report.mode == LogprobsMode::processed_logprobs ||
                          report.mode == LogprobsMode::processed_logits);
  return use.only_top_p && !reads_kept && slot.filters.top_p_decay == 1 &&
         slot.filters.value(Stage::top_p) >= kLeastRejectingTopP;
}

// Whether the fast path has all that the request uses.
bool has_common_features(const Slot& slot) {
  const Filters& filters = slot.filters;
  return !slot.has_any(~(kEdits | stages_with(kOnFastPath))) &&
         !(slot.has(Stage::temperature) && filters.dynatemp_range > 0) &&
         !(slot.has(Stage::top_k) &&
           (filters.top_k > kShortList || filters.value(Stage::top_k) != 0)) &&
         !needs_long_lists(slot.report);
}

}  // namespace

Plan plan_for(const Slot& slot) {
  const Filters& filters = slot.filters;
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
            .wide_marked_draw = wide && slot.watermark.width > 0,
            .top_p_by_rejection = can_reject(slot, use),
            .edits = slot.has_any(kEdits),
            .masked = slot.has(Stage::allowed_token_ids),
            .independent_rows = has_independent_rows(slot),
            .untracked = is_untracked(slot),
            .common = has_common_features(slot) && !flat};
  const bool reports_whole_row = reports(LogprobsMode::tempered_logprobs) ||
                                 (reports(LogprobsMode::processed_logprobs) && !use.narrowed);
  if (reports_whole_row && plan.edited_temperature == 0)
    plan.edited_temperature = filters.greedy ? 1 : filters.temperature;
  const bool sums_anyway = reports_whole_row || filters.dynatemp_range > 0 ||
                           (plan.raw_total && plan.edited_temperature == 1);
  plan.estimated_total =
      plan.top_p_by_rejection && !sums_anyway && !slot.has(Stage::thinking_token_budget);
  plan.edited_total = plan.edited_temperature != 0 && !plan.estimated_total;
  return plan;
}

}  // namespace samedraw
