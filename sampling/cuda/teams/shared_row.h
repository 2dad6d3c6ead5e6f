// Lets several blocks share a row's long sums. Each runs the pipeline as far as `join`, and adds
// the mass of its own range of tiles to the row's totals. The last to arrive goes on with those
// totals and the others leave, so no block waits for another.
#pragma once

#include "sampling/cuda/teams/bounds.h"
#include "sampling/cuda/teams/mass_bins.h"

namespace samedraw::cuda {

SAMEDRAW_DEVICE RowSummary summary_of(int row) {
  const TeamMemory& memory = team_memory();
  return {memory.workspace.summaries[row - memory.assignment.first_summarized],
          memory.assignment.vocab_size};
}

// Whether this block is the last of `count` to call it. If so, it sees what the others wrote
// before, and in publish(), which one thread calls.
template <class F>
SAMEDRAW_DEVICE bool is_last_to_arrive(std::uint32_t& counter, int count, F publish) {
  bool& last = team_memory().arrived_last;
  wait_for_previous_launch();  // which clears the partial results
  Block::once([&] {
    publish();
    last = count_arrival(counter) == static_cast<std::uint32_t>(count);
  });
  return last;
}

SAMEDRAW_OUTLINE inline float find_top(const float* tile_max, int tiles) {
  return Block::highest_of(tiles, [=](int tile) { return tile_max[tile]; });
}

SAMEDRAW_DEVICE float top_of(const float* tile_max, int tiles) {
  const TeamMemory& memory = team_memory();
  return tile_max == memory.raw_tile_max.data() ? from_ordinal(memory.raw_top)
                                                : uniform_in_warp(find_top(tile_max, tiles));
}

// Publishes the choice for this block's row. Returns true in the last of an entry's rows to finish,
// whose block then verifies them all.
SAMEDRAW_DEVICE bool hand_over(const Choice& choice, const Entry& entry) {
  Choice& published = summary_of(team_memory().assignment.row).partial_results().choice;
  return is_last_to_arrive(
      summary_of(static_cast<int>(entry.place.row)).partial_results().rows_done,
      entry.num_drafts + 1, [&] { published = choice; });
}

// Reads the published choices of an entry's rows in order, with a row for each lane in flight.
class HandedOver {
 public:
  SAMEDRAW_DEVICE Choice read(const Entry& entry, int row) {
    const int lane = row % kLanes;
    if (lane == 0) {
      const int own = lesser(row + lane_index(), entry.num_drafts);
      own_ = summary_of(static_cast<int>(entry.place.row) + own).partial_results().choice;
    }
    return {__shfl_sync(kAllLanes, own_.token, lane), __shfl_sync(kAllLanes, own_.num_nans, lane),
            static_cast<Fault>(__shfl_sync(kAllLanes, static_cast<int>(own_.fault), lane))};
  }

 private:
  Choice own_;
};

SAMEDRAW_DEVICE Band band_with_mass(const Scale& scale) {
  return Band::everything().within(last_key(scale.floor), first_key(scale.top));
}

SAMEDRAW_DEVICE const SharedTotal* find_total(const Row& row, const Scale& scale) {
  const TeamMemory& memory = team_memory();
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < memory.num_totals; ++i) {
    const SharedTotal& total = memory.totals[i];
    if (total.tile_max == row.tile_max && total.top == scale.top &&
        total.temperature == scale.temperature) {
      return &total;
    }
  }
  return nullptr;
}

// The bins of the edited row, under `Assignment::bins_total`.
SAMEDRAW_DEVICE MassBins bins_of_row() {
  const TeamMemory& memory = team_memory();
  const Row& row = memory.work.edited;
  const SlotState& state = memory.work.state;
  const Filters& filters = filters_at(memory.slot, state);
  return {Scale::of(top_of(row.tile_max, row.tiles()), memory.entry.plan.edited_temperature),
          decayed_top_p({filters.value(Stage::top_p), filters, memory.slot, state}), row.size};
}

SAMEDRAW_DEVICE Mass* shared_bins() {
  const TeamMemory& memory = team_memory();
  return memory.workspace.mass_bins[memory.assignment.row - memory.assignment.first_summarized];
}

// Fills the histogram of a block's range of tiles, and returns their mass. With the row to itself
// the block brackets the cut at once. Otherwise it leaves that to `bracket_shared_cut`.
SAMEDRAW_OUTLINE inline Mass bin_masses(TileRange range, Scale scale) {
  TeamMemory& memory = team_memory();
  const MassBins bins = bins_of_row();
  if (!bins.usable()) {
    Block::once([&] { memory.assignment.bins_total = false; });
    return mass_in(memory.work.edited, range, scale);
  }
  const Mass mass = bins.fill(memory.work.edited, range);
  if (memory.assignment.parts == 1) {
    bins.bracket_cut(mass, MassBins::own());
  } else {
    Block::for_each(kMassBins, [all = shared_bins()](int bin) {
      if (const Mass own = MassBins::own()[bin]; own != 0) add_atomically(all[bin], own);
    });
  }
  return mass;
}

// In the last of a row's blocks to arrive.
SAMEDRAW_OUTLINE inline void bracket_shared_cut() {
  const TeamMemory& memory = team_memory();
  const Row& row = memory.work.edited;
  const MassBins bins = bins_of_row();
  const SharedTotal* total = find_total(row, bins.scale());
  if (total == nullptr) return;
  bins.bracket_cut(total->sums[0], shared_bins());
}

SAMEDRAW_OUTLINE inline void own_total(const Row& row, float temperature, bool entropy) {
  assume_shared(&row);
  TeamMemory& memory = team_memory();
  const Scale scale = Scale::of(top_of(row.tile_max, row.tiles()), temperature);
  const Assignment& own = memory.assignment;
  const bool known = find_total(row, scale) != nullptr;
  const bool binned = own.bins_total && memory.bracket.band.empty();
  if (!has_total(scale.top) || (known && !binned)) return;
  const int each = (row.tiles() + own.parts - 1) / own.parts;
  const TileRange range{lesser(own.part * each, row.tiles()),
                        lesser((own.part + 1) * each, row.tiles())};
  entropy = entropy && !binned;
  const Sums<DepthTerm> sums =
      entropy ? depths_in(row, range, scale)
              : Sums<DepthTerm>{binned ? bin_masses(range, scale) : mass_in(row, range, scale), 0};
  if (known) return;
  Block::once([&] {
    const int index = memory.num_totals++;
    SAMEDRAW_CHECK(index < kSharedTotals, "a row shares a raw and an edited total at most");
    memory.totals[index] = {row.tile_max, scale.top, temperature, entropy ? 2 : 1, sums};
    if (own.parts == 1) return;
    Sums<DepthTerm>& all = summary_of(own.row).partial_results().totals[index];
    add_atomically(all[0], sums[0]);
    if (entropy) add_atomically(all[1], sums[1]);
  });
}

SAMEDRAW_OUTLINE inline void join_rest() {
  TeamMemory& memory = team_memory();
  const int parts = memory.assignment.parts;
  PartialResults& partial_results = summary_of(memory.assignment.row).partial_results();
  const bool last = is_last_to_arrive(partial_results.blocks_done, parts, [] {});
  Block::once([&] {
    memory.assignment.part = 0;
    memory.assignment.parts = last ? 1 : 0;
    if (!last) return;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSharedTotals; ++i) memory.totals[i].sums = partial_results.totals[i];
  });
  // A block that has no row, or an empty one, joins with no total.
  if (last && memory.assignment.bins_total && memory.summarized_row >= 0 && memory.num_totals > 0)
    bracket_shared_cut();
}

// The Team's calls of these names: see sampling/row/team.h.
class SharedRow {
 public:
  SAMEDRAW_DEVICE static void share_total(const Row& row, float temperature, bool entropy) {
    const Assignment& own = team_memory().assignment;
    // If the fast path gave up, its bracket stands, and there may be no room for another total.
    const bool bins = own.bins_total && !team_memory().gave_up;
    if (own.parts > 1 || bins) own_total(row, temperature, entropy);
  }

  SAMEDRAW_DEVICE static bool join() {
    const int& parts = team_memory().assignment.parts;
    if (parts > 1) join_rest();
    return parts == 1;
  }

  SAMEDRAW_DEVICE static MassBounds bound_total(const Row& row, const Scale& scale) {
    if (const SharedTotal* total = find_total(row, scale)) return {total->sums[0], total->sums[0]};
    const TeamMemory& memory = team_memory();
    if (!memory.assignment.has_estimate) return {};
    return estimated_total(row, summary_of(memory.summarized_row).strip_masses(), scale);
  }

  SAMEDRAW_DEVICE static const CutBracket* bracket_of_top_p() {
    const CutBracket& bracket = team_memory().bracket;
    return bracket.band.empty() ? nullptr : &bracket;
  }

 protected:
  // Sets `sums` and returns true if `share_total` has already summed this term over this band.
  template <class Term>
  SAMEDRAW_DEVICE static bool cached_sums(const Row& row, const Band& band, const Term& term,
                                          Sums<Term>& sums) {
    if constexpr (std::is_same_v<Term, MassTerm> || std::is_same_v<Term, DepthTerm>) {
      const SharedTotal* total = find_total(row, term.scale);
      const Band whole = band_with_mass(term.scale);
      if (total == nullptr || total->terms < Term::size) return false;
      for (int n = 0; n < Term::size; ++n) sums[n] = total->sums[n];
      return band.lo == whole.lo && band.hi == whole.hi;
    }
    return false;
  }
};

}  // namespace samedraw::cuda
