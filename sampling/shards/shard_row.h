// This rank's columns of one row. Passes number them from 0, and messages have the vocabulary's
// ids.
#pragma once

#include "sampling/jobs/shard_job.h"
#include "sampling/rules/choose.h"

namespace samedraw {

// A `SamplingTeam` whose rows start at token `first_id()`. Its edits take the vocabulary's ids, and
// its draws have the noise of those ids.
template <class T>
concept ShardTeam = SamplingTeam<T> && requires(T team) {
  { team.first_id() } -> std::same_as<int>;
};

// Entry `index` of a job. A GPU points these at its copies in shared memory.
struct ShardRequest {
  const ShardJob& job;
  int index;
  const Entry& entry;
  const ShardEntry& shard;
  const Slot& slot;
};

// The columns of a shard that a team works on. Sums over several teams' columns add up as those of
// several ranks do, so a GPU may split a shard in the second phase.
struct ShardColumns {
  int first;  // a multiple of kTileSize
  int count;
};

// Row `row` of an entry, and the state that its request has there.
struct ShardRow : ShardRequest {
  int row;
  SlotState state;
  IdSpan ahead;  // see `RowWork::drafts`
  ShardColumns columns;
  // A team that lacks the shard's first columns has a copy of its own, and reports nothing.
  Decision& decision;

  [[nodiscard]] SAMEDRAW_INLINE const ShardPlan& plan() const { return shard.plan; }
  [[nodiscard]] SAMEDRAW_INLINE int number() const {
    return static_cast<int>(entry.place.row) + row;
  }
  [[nodiscard]] SAMEDRAW_INLINE Place place() const {
    return entry.place.after(row, slot.report, job.step.slots.vocab_size, job.step.table.columns);
  }
  // The history's length before this step.
  [[nodiscard]] SAMEDRAW_INLINE int start() const { return state.length - row; }
  [[nodiscard]] SAMEDRAW_INLINE float* kept_tile_max() const {
    return job.tile_max + std::int64_t{number()} * job.tile_stride;
  }

  // Its part of a first or a second message.
  [[nodiscard]] SAMEDRAW_INLINE std::int64_t offer_offset() const {
    return shard.first_at + row * plan().offer_bytes();
  }
  [[nodiscard]] SAMEDRAW_INLINE ShardOffer offer_in(std::byte* message) const {
    return {message + offer_offset(), plan()};
  }
  [[nodiscard]] SAMEDRAW_INLINE ShardSums sums_in(std::byte* message) const {
    return ShardSums(message + shard.second_at + std::int64_t{row} * plan().sums_bytes());
  }

  // The token that the request must give here, or -1.
  [[nodiscard]] SAMEDRAW_INLINE int forced() const {
    const int output_length = state.length - slot.prompt_length;
    return output_length < size_of(slot.forced_ids) ? slot.forced_ids[output_length] : -1;
  }
  [[nodiscard]] SAMEDRAW_INLINE Noise noise() const {
    return {slot.seed, position_of(slot, state)};
  }
};

// A checksum of what the digest of the calls cannot cover, since it may be on the device: a
// request's `length` and its latest tokens before this step, the entry's drafts, and `mask`. A null
// `mask` counts as one that allows every token. The result is never 0.
template <class Team>
SAMEDRAW_TEAM std::uint32_t state_check(Team& team, const ShardRequest& request, int length,
                                        const std::int32_t* mask = nullptr) {
  const StepJob& step = request.job.step;
  const Entry& entry = request.entry;
  const auto checksum = [&](int count, auto word_at) {
    return team.sum(count, [=](int i) { return Noise::premixed_id(word_at(i)) * (2 * i + 1); });
  };
  const int checked = lesser(length, kCheckedTokens);
  const std::int32_t* tokens = request.slot.history.tokens + (length - checked);
  const std::int32_t* drafts =
      entry.num_drafts > 0 ? step.drafts_of(entry, request.index) : nullptr;
  std::uint64_t sum = checksum(checked + entry.num_drafts, [=](int i) {
    return i < checked ? tokens[i] : drafts[i - checked];
  });
  if (mask != nullptr) {
    const int whole_words = step.slots.vocab_size / 32;
    const std::uint32_t last_bits = bit_of(step.slots.vocab_size) - 1;
    sum += checksum(whole_words, [=](int w) { return ~mask[w]; }) << 24;
    if (last_bits != 0) sum += std::uint64_t{~mask[whole_words] & last_bits} << 32;
  }
  return Noise(sum, length).hash(0) | 1;
}

// Makes the team's columns its `RowWork`. The first phase reads them for their tile maxima, and
// keeps those if the second will need them.
template <class Team>
SAMEDRAW_TEAM void open_shard(Team& team, const ShardRow& at, bool first_read, bool edited) {
  const StepJob& step = at.job.step;
  const auto* start = static_cast<const std::byte*>(step.logits.row(at.number()));
  const Row raw{start + std::int64_t{at.columns.first} * size_of(step.logits.dtype),
                step.logits.dtype, at.columns.count};
  RowWork work{at.number(), {}, raw, raw, at.state, at.ahead};
  if (first_read) {
    team.start_row(work);
  } else {
    work.set_summary({at.kept_tile_max() + at.columns.first / kTileSize, 0});
    team.once([&] { team.work() = work; });
  }
  if (first_read && at.plan().sums_bytes() > 0) {
    team.for_each_read(
        raw.tiles(), [from = team.work().raw.tile_max](int tile) { return from[tile]; },
        [kept = at.kept_tile_max()](int tile, float highest) { kept[tile] = highest; });
  }
  if (edited && raw.size > 0 && (at.entry.plan.edits || step.grammar.data != nullptr))
    edit_row(team, step, at.slot);
}

// A row's distribution under the filters that need only its top logit.
template <class Team>
struct Thresholds {
  Distribution<Team> kept;
  Distribution<Team> before_top_p;
  double top_p = 1;

  SAMEDRAW_TEAM Thresholds(const ShardRow& at, const Distribution<Team>& all)
      : kept(all), before_top_p(all) {
    const Filters& filters = at.slot.filters;
    kept.drop_finite_if_any_infinite();
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < filters.count; ++i) {
      const Stage stage = filters.order[i];
      const FilterInput in{filters.value(stage), filters, at.slot, at.state};
      if (stage == Stage::temperature) kept.set_temperature(filters.temperature);
      if (stage == Stage::min_p) apply(Rule<Stage::min_p>{}, in, kept);
      if (stage != Stage::top_p) continue;
      before_top_p = kept;
      top_p = decayed_top_p(in);
    }
  }
};

template <class Team>
SAMEDRAW_TEAM void clear_words(Team& team, void* start, std::int64_t bytes) {
  team.for_each(static_cast<int>(bytes / 8),
                [=](int i) { __builtin_memset(static_cast<std::uint64_t*>(start) + i, 0, 8); });
}

}  // namespace samedraw
