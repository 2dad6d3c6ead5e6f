// The filters. Each narrows a distribution's band or sets its temperature.
#pragma once

#include "sampling/jobs/slot.h"
#include "sampling/row/distribution.h"

namespace samedraw {

inline constexpr double kLeastTemperature = 1e-5;

// The lowest logit whose probability is at least exp(log_ratio) times the top token's. The slack
// keeps a token that meets the threshold exactly.
SAMEDRAW_INLINE double logit_at(const Scale& scale, double log_ratio) {
  return scale.top + scale.temperature * (log_ratio - 1e-12);
}

SAMEDRAW_INLINE double log_of_share(double share) { return logarithm(greater(share, 0x1p-1022)); }

template <class Team>
SAMEDRAW_TEAM float dynamic_temperature(const Filters& filters, Distribution<Team>& kept) {
  const int count = filters.dynatemp_range > 0 ? kept.count() : 0;
  if (count <= 1) return filters.temperature;
  const double flatness = lesser(kept.entropy() / logarithm(count), 1.0);
  const double exponent = filters.dynatemp_exponent;
  const double share = flatness > 0 ? exponential(exponent * logarithm(flatness))
                                    : static_cast<double>(exponent == 0);
  const double lo = greater(filters.temperature - filters.dynatemp_range, 0.0);
  const double hi = filters.temperature + filters.dynatemp_range;
  return saturate(greater(lo + (hi - lo) * share, kLeastTemperature));
}

// The population standard deviation of the kept logits. Distances are summed in fixed point, in a
// unit that the logits' range sets.
template <class Team>
SAMEDRAW_TEAM double standard_deviation(const Distribution<Team>& kept) {
  const Scale& scale = kept.scale();
  const float range = -scale.gap(kept.extent(kept.band()).lowest);
  // A power of two that takes the range to [2^26, 2^27), or as far as a float can.
  const auto exponent = static_cast<int>(bits_as<std::uint32_t>(range) >> 23 & 0xff);
  const auto per_gap =
      bits_as<float>(static_cast<std::uint32_t>(lesser(280 - exponent, 254)) << 23);
  const auto gaps = kept.sum(kept.band(), GapTerm{scale, -per_gap});
  const auto count = static_cast<double>(gaps[1]);
  const auto mean = static_cast<float>(static_cast<double>(gaps[0]) / count);
  const auto squares =
      kept.sum(kept.band(), DeviationTerm{scale, per_gap * -0x1p-7F, mean * 0x1p-7F});
  return __builtin_sqrt(static_cast<double>(squares[0]) / count) * 0x1p9 / per_gap;
}

SAMEDRAW_INLINE std::uint32_t position_of(const Slot& slot, const SlotState& state) {
  return slot.position_offset + static_cast<std::uint32_t>(state.length);
}

// The lowest logit whose probability is at least exp(log_probability).
template <class Team>
SAMEDRAW_TEAM double logit_with(double log_probability, Distribution<Team>& kept) {
  return logit_at(kept.scale(), log_probability + kept.log_normaliser());
}

// What a filter reads besides the distribution.
struct FilterInput {
  double value;  // its number in the table of stages
  const Filters& filters;
  const Slot& slot;
  const SlotState& state;
};

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::temperature>, FilterInput in, Distribution<Team>& kept) {
  const Filters& filters = in.filters;
  kept.set_temperature(Team::kAllFilters ? dynamic_temperature(filters, kept)
                                         : filters.temperature);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::top_n_sigma>, FilterInput in, Distribution<Team>& kept) {
  if (kept.scale().infinite()) return;
  kept.keep_from(kept.scale().top - in.value * standard_deviation(kept));
}

// Every thread sums the same few terms in the same order, so the sums need not be integers.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::top_h>, FilterInput in, Distribution<Team>& kept) {
  constexpr int kCandidates = 100;
  kept.keep_first(kCandidates);
  const double log_normaliser = kept.log_normaliser();
  const std::span<const Key> keys = kept.sorted(kCandidates);
  const auto entropy_term = [&](Key key) {
    const double log_p = kept.scale().relative(value_of(key)) - log_normaliser;
    return -log_p * exponential(log_p);
  };
  double entropy = 0;
  for (const Key key : keys) entropy += entropy_term(key);
  std::size_t count = 1;
  for (double sum = entropy_term(keys[0]); count < keys.size(); ++count) {
    sum += entropy_term(keys[count]);
    if (sum > in.value * entropy) break;
  }
  kept.keep_through(keys[count - 1]);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::min_p>, FilterInput in, Distribution<Team>& kept) {
  kept.keep_from(logit_at(kept.scale(), log_of_share(in.value)));
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::top_k>, FilterInput in, Distribution<Team>& kept) {
  if (Team::kAllFilters && in.filters.keep_ties) return kept.keep_first_and_ties(in.filters.top_k);
  kept.keep_first(in.filters.top_k);
}

SAMEDRAW_INLINE double decayed_top_p(const FilterInput& in) {
  const Filters& filters = in.filters;
  if (filters.top_p_decay == 1) return in.value;
  return greater(in.value * power(filters.top_p_decay, in.state.length - in.state.decay_since),
                 lesser(in.value, filters.top_p_min));
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::top_p>, FilterInput in, Distribution<Team>& kept) {
  if (const double top_p = decayed_top_p(in); top_p < 1) kept.keep_mass(top_p);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::typical_p>, FilterInput in, Distribution<Team>& kept) {
  kept.keep_typical(in.value);
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::epsilon_cutoff>, FilterInput in, Distribution<Team>& kept) {
  kept.keep_from(logit_with(log_of_share(in.value), kept));
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::eta_cutoff>, FilterInput in, Distribution<Team>& kept) {
  const double log_eta = log_of_share(in.value);
  kept.keep_from(logit_with(lesser(log_eta, log_eta / 2 - kept.entropy()), kept));
}

// Squaring the probabilities gives the masses at half the temperature.
template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::p_less>, FilterInput /*in*/, Distribution<Team>& kept) {
  Distribution squared = kept;
  squared.set_temperature(kept.scale().temperature / 2);
  kept.keep_from(logit_with(squared.log_normaliser() - 2 * kept.log_normaliser(), kept));
}

template <class Team>
SAMEDRAW_TEAM void apply(Rule<Stage::xtc>, FilterInput in, Distribution<Team>& kept) {
  if (uniform(Noise(in.slot.seed, position_of(in.slot, in.state), 1).hash(0)) >= in.value) return;
  const double threshold = in.filters.xtc_threshold;
  if (threshold == 0) return kept.drop_top_choices(-kInfinity);
  // Stops if even the top token is below the threshold. This compares probabilities, since adding
  // the threshold to a huge or infinite logit would round it away.
  const double log_threshold = log_of_share(threshold);
  if (log_threshold + kept.log_normaliser() > 1e-12) return;
  kept.drop_top_choices(logit_with(log_threshold, kept));
}

template <class Team>
SAMEDRAW_TEAM void apply_filter(Stage stage, const Filters& filters, const Slot& slot,
                                const SlotState& state, Distribution<Team>& kept) {
  for_each_stage([&]<Stage kStage>(Rule<kStage> rule) {
    if constexpr (kStage >= Stage::temperature &&
                  (Team::kAllFilters || has_trait(kStage, kOnFastPath))) {
      if (stage == kStage) apply(rule, {filters.value(kStage), filters, slot, state}, kept);
    }
  });
}

}  // namespace samedraw
