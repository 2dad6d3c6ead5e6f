// The gradient of logprobs and entropy with respect to the logits.
//
// With probabilities p at temperature T, token t's logprob has the gradient ([i = t] - p_i) / T,
// and the entropy H has -p_i (ln p_i + H) / T. In bits below the top, ln p_i + H is the mean depth
// less token i's own. So apart from the few scored tokens, a logit's gradient is its mass times a
// linear function of its gap, and any range of columns can be written alone.
//
// A kept set's softmax reaches only its own tokens. If the entropy beside it is the vocabulary's,
// the gradient is the sum of two softmaxes' parts.
#pragma once

#include "sampling/jobs/score_jobs.h"
#include "sampling/row/narrow.h"

namespace samedraw {

struct Columns {
  int begin;
  int end;
};

// Maps a logit, or a vector of them, to the part of its gradient that comes from the normaliser.
struct SoftmaxGradient {
  Scale scale;
  float per_mass;
  float per_mass_and_gap;

  // `by_logprobs` is the sum of the loss's gradients with respect to all of the row's logprobs.
  SAMEDRAW_INLINE static SoftmaxGradient of(const SavedSoftmax& stats, float by_logprobs,
                                            float by_entropy) {
    const float by_depth = by_entropy * static_cast<float>(kLn2);
    return {stats.scale, -(by_logprobs + by_depth * stats.mean_depth) * stats.per_mass,
            -(by_depth * stats.scale.slope) * stats.per_mass};
  }

  template <class F>
  SAMEDRAW_INLINE F operator()(F x) const {
    using L = Lanes<F>;
    const F gap = scale.gap(x);
    const F value = scale.weight(gap) * L::fma(gap, L::splat(per_mass_and_gap), L::splat(per_mass));
    return x >= scale.floor ? value : L::splat(0);
  }
};

// Beside `once` and `for_each`, the team has two collectives that write a range of columns, which
// may be empty: map(row, columns, f, out) writes f of the row's stored values, and
// clear(columns, out) writes 0.
template <class Team>
SAMEDRAW_TEAM void write_gradient(Team& team, const GradientJob& job, DType dtype, int index,
                                  Columns columns) {
  // All loads come first, so that a GPU has them in flight together.
  const auto of_row = [=](const float* values) { return values == nullptr ? 0 : values[index]; };
  const float by_logprob = of_row(job.by_logprob);
  const float by_others_total = of_row(job.by_others_total);
  const float by_entropy = of_row(job.by_entropy);
  const RowStats stats = job.saved.rows[index];
  const SetStats set = job.saved.sets == nullptr ? SetStats{} : job.saved.sets[index];
  const Row row{job.logits.row(index), dtype, job.size};
  const OutRow out{static_cast<char*>(job.out) + std::int64_t{index} * job.columns * size_of(dtype),
                   dtype};
  const int end = greater(lesser(columns.end, job.size), columns.begin);
  const bool has_set = set.has_set != 0;
  const bool invalid = __builtin_isnan(stats.softmax.per_mass) != 0;
  const bool has_softmax = stats.softmax.per_mass != 0 && !invalid;
  const bool has_second = set.vocabulary.per_mass != 0 && job.by_entropy != nullptr;

  const float by_token = stats.token < 0 ? 0 : by_logprob;
  const SoftmaxGradient softmax =
      SoftmaxGradient::of(stats.softmax, job.raw_logits ? 0 : by_token + by_others_total,
                          has_set && job.vocabulary_entropy ? 0 : by_entropy);
  const SoftmaxGradient over_all =
      has_set ? SoftmaxGradient::of(set.vocabulary, 0, by_entropy) : softmax;
  const bool dense = has_set ? has_second : has_softmax;
  if (dense) team.map(row, {columns.begin, end}, over_all, out);
  team.clear({dense ? end : columns.begin, columns.end}, out);
  if (invalid) {
    team.for_each(end - columns.begin,
                  [&](int i) { out.set(columns.begin + i, __builtin_nanf("")); });
  }
  if (!has_softmax) return;

  // All parts are added before the one rounding, since they nearly cancel for a likely token.
  const auto write = [&](int token, float by_value) {
    if (token < job.first_id + columns.begin || token - job.first_id >= end) return;
    const int id = token - job.first_id;
    const float x = row.stored(id);
    const float own = by_value + (token == stats.token ? by_token : 0);
    const float first = softmax(x) + own / stats.softmax.scale.temperature;
    out.set(id, has_second ? first + over_all(x) : first);
  };
  if (has_set) {
    const IdSpan kept = job.kept.of(index);
    team.for_each(size_of(kept), [&](int i) { write(kept[i], 0); });
  }
  team.once([&] { write(stats.token, 0); });
  if (job.num_others == 0) return;
  const std::int32_t* ids = job.other_ids + std::int64_t{index} * job.num_others;
  const float* by_others = job.by_others + std::int64_t{index} * job.num_others;
  team.for_each(job.num_others, [&](int first) {
    if (ids[first] < 0 || (first > 0 && ids[first - 1] == ids[first])) return;
    float sum = 0;
    SAMEDRAW_NO_UNROLL
    for (int i = first; i < job.num_others && ids[i] == ids[first]; ++i) sum += by_others[i];
    write(ids[first], sum);
  });
}

}  // namespace samedraw
