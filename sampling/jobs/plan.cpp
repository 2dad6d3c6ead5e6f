#include "sampling/jobs/plan.h"

#include "sampling/jobs/scratch.h"

namespace samedraw {
namespace {

// Above this temperature, a filter other than top-k usually keeps thousands of tokens.
constexpr float kFlatTemperature = 2;

// Above this temperature, the winner of a draw is seldom among a row's first few hundred tokens.
constexpr float kDeepDrawTemperature = 1.4F;

// Below this, finding top-p's cut costs less than the draws that it would reject.
constexpr double kLeastRejectingTopP = 0.4;

// How the filters use the row before any of them has dropped a token.
struct FilterUse {
  float summed_at = 0;  // the temperature at which one of them sums its mass, or 0
  bool entropy = false;
  bool narrowed = false;
  bool shortlisted = false;  // by top-k
  bool top_p_first = false;  // of those that drop tokens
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
    use.top_p_first = use.top_p_first || use.only_top_p;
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

// Whether top-p keeps too many tokens to list on a model's less certain rows.
bool has_wide_nucleus(const Filters& filters, const FilterUse& use) {
  if (!use.top_p_first) return false;
  return use.summed_at > 1.1F || (use.summed_at >= 0.8F && filters.value(Stage::top_p) >= 0.65);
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
bool has_common_features(const Slot& slot, const Filters& filters, const FilterUse& use) {
  const ReportOptions& report = slot.report;
  return (filters.stages & ~stages_with(kOnFastPath)) == 0 &&
         !(filters.has(Stage::temperature) && filters.dynatemp_range > 0) &&
         !(filters.has(Stage::top_k) && (filters.top_k > kShortList || filters.keep_ties)) &&
         !report.whole_vocab && report.top_n <= kShortList &&
         (use.narrowed || report.max_kept <= kShortList);
}

Plan plan_with(const Slot& slot, const Filters& filters) {
  const FilterUse use = use_by(filters);
  const auto reports = [&](LogprobsMode mode) {
    return slot.report.logprobs && slot.report.mode == mode;
  };
  const bool flat = use.narrowed && !use.shortlisted && filters.temperature > kFlatTemperature;
  const bool wide_nucleus = has_wide_nucleus(filters, use);
  const bool wide =
      !filters.greedy && (!use.narrowed || flat || (wide_nucleus && !use.shortlisted));
  const bool rejects = can_reject(slot, filters, use);
  Plan plan{.edited_temperature = use.summed_at,
            .raw_total = reports(LogprobsMode::raw_logprobs) ||
                         (reports(LogprobsMode::raw_logits) && slot.report.entropy),
            .entropy = use.entropy || slot.report.entropy,
            .wide_draw = wide && slot.watermark.width == 0,
            .wide_marked_draw = wide && slot.watermark.width > 0 && !marks_by_probability(slot),
            .top_p_by_rejection = rejects,
            .edits = slot.has_any(kEdits),
            .masked = slot.has(Stage::allowed_token_ids),
            .penalises_prompt = slot.penalties.prompt != nullptr,
            .independent_rows = has_independent_rows(slot),
            .untracked = !slot.has_any(stages_with(kHasState) & ~set_of(Stage::penalties)) &&
                         !(slot.has(Stage::penalties) && slot.penalties.window > 0),
            .common = has_common_features(slot, filters, use) && (!flat || rejects)};
  const bool reports_whole_row = reports(LogprobsMode::tempered_logprobs) ||
                                 (reports(LogprobsMode::processed_logprobs) && !use.narrowed);
  if (reports_whole_row && plan.edited_temperature == 0)
    plan.edited_temperature = filters.greedy ? 1 : filters.temperature;
  // The pass that fills the bins gives no entropy.
  plan.binned_total = wide_nucleus && (!rejects || use.summed_at > kDeepDrawTemperature) &&
                      filters.dynatemp_range == 0 && !(reports_whole_row && plan.entropy);
  const bool sums_anyway = plan.binned_total || reports_whole_row || filters.dynatemp_range > 0 ||
                           (plan.raw_total && plan.edited_temperature == 1);
  const bool raises_prompt = plan.penalises_prompt && slot.penalties.repetition < 1;
  plan.estimated_total = plan.top_p_by_rejection && !sums_anyway && !raises_prompt &&
                         !slot.has_any(stages_with(kForcesToken));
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
  plan.binned_total = plan.binned_total && thinking.binned_total && same_total;
  plan.entropy = plan.entropy || thinking.entropy;
  plan.wide_draw = plan.wide_draw || thinking.wide_draw;
  plan.wide_marked_draw = plan.wide_marked_draw || thinking.wide_marked_draw;
  plan.top_p_by_rejection = plan.top_p_by_rejection && thinking.top_p_by_rejection;
  plan.common = plan.common && thinking.common;
  return plan;
}

}  // namespace samedraw
