#include "sampling/jobs/shard_plan.h"

namespace samedraw {
namespace {

// A draw with no filter needs only the first token, the winner and any that nearly tie with it.
constexpr int kUnfilteredRoom = 8;

// What the filters allow, whatever the request reports.
ShardPlan plan_for_filters(const Filters& filters) {
  if (filters.greedy) return {.method = ShardMethod::greedy, .keys = 1};
  bool cut = false;
  for (const Stage stage : std::span(filters.order).first(filters.count)) {
    // These two need to know only the row's top logit.
    if (stage == Stage::min_p || (stage == Stage::temperature && filters.dynatemp_range == 0))
      continue;
    if (stage == Stage::top_k && !cut && !filters.keep_ties && filters.top_k <= kMostListed)
      return {.method = ShardMethod::listed, .keys = filters.top_k};
    // Top-p needs the mass of what it starts from, which an earlier cut leaves unknown.
    if (stage != Stage::top_k && (stage != Stage::top_p || cut)) return {};
    cut = true;
  }
  return {.method = ShardMethod::frontier,
          .cut = cut,
          .keys = filters.count > 1 ? kFrontierRoom : kUnfilteredRoom};
}

ShardPlan plan_for_messages(const Slot& slot) {
  ShardPlan plan = plan_for_filters(slot.filters);
  const ReportOptions& report = slot.report;
  const bool listed = plan.method == ShardMethod::listed;
  if (plan.method == ShardMethod::owner || slot.has(Stage::logits_processors) ||
      slot.has(Stage::thinking_params))
    return {};
  if (slot.watermark.width > 0 && plan.method == ShardMethod::frontier) return {};
  if (report.whole_vocab || (report.max_kept > 0 && !listed)) return {};
  if (!report.logprobs) return plan;

  const bool processed = report.mode == LogprobsMode::processed_logprobs ||
                         report.mode == LogprobsMode::processed_logits;
  if (processed && plan.cut) return {};
  if (processed && listed) return plan;
  plan.reports_sums = true;
  plan.reports_raw = !processed && report.mode != LogprobsMode::tempered_logprobs;
  plan.top_n = report.top_n;
  plan.named = report.num_named;
  return plan.offer_bytes() <= kMostOfferBytes ? plan : ShardPlan{};
}

}  // namespace

ShardPlan shard_plan_for(const Slot& slot) {
  ShardPlan plan = plan_for_messages(slot);
  // What `min_tokens` bans in a shard depends on all of that shard's columns.
  plan.splits_sums = plan.sums_bytes() > 0 && !slot.has(Stage::min_tokens);
  return plan;
}

}  // namespace samedraw
