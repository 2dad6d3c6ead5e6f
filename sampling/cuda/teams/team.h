// The CUDA Team: one thread block. All of its state is in shared memory.
#pragma once

#include "sampling/cuda/primitives/list_select.h"
#include "sampling/cuda/primitives/sort.h"
#include "sampling/cuda/teams/shared_row.h"

namespace samedraw::cuda {

class BlockTeam : public Block, public SharedRow {
 public:
  static constexpr int kListSize = kListKeys;

  // Structs are copied to shared memory in parallel, one word by each thread.
  using Word [[gnu::may_alias]] = std::uint64_t;

  template <class T>
  SAMEDRAW_DEVICE static Word word_of(const T& from) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) == 8 && sizeof(T) <= 8 * kThreads);
    return threadIdx.x < sizeof(T) / 8 ? reinterpret_cast<const Word*>(&from)[threadIdx.x] : 0;
  }

  template <class T>
  SAMEDRAW_DEVICE static void set_word(T& to, Word word) {
    if (threadIdx.x < sizeof(T) / 8) reinterpret_cast<Word*>(&to)[threadIdx.x] = word;
  }

  // Assigns the block to a row of `job`, whose summary the previous launch may still be writing.
  // For a step, `entry` is the row's. It copies all that the pipeline reads to shared memory, with
  // the loads in flight together.
  template <class Job>
  SAMEDRAW_DEVICE static void assign(const Job& job, const Workspace& workspace, const Entry* entry,
                                     const Assignment& assignment) {
    TeamMemory& memory = team_memory();
    const Word of_job = word_of(job);
    const Word of_workspace = word_of(workspace);
    Word of_entry = 0;
    Word of_slot = 0;
    SlotState state{};
    if constexpr (std::is_same_v<Job, StepJob>) {
      of_entry = word_of(*entry);
      if (entry->slot >= 0) of_slot = word_of(job.slots.slots[entry->slot]);
      if (entry->slot >= 0 && thread_index() == 0) state = job.slots.states[entry->slot];
    }
    __syncthreads();
    set_word(memory.job<Job>(), of_job);
    set_word(memory.workspace, of_workspace);
    set_word(memory.entry, of_entry);
    set_word(memory.slot, of_slot);
    if (thread_index() == 0) {
      memory.block.tickets = 0;
      memory.state = state;
      memory.assignment = assignment;
      memory.summarized_row = -1;
      memory.gave_up = false;
    }
    __syncthreads();
  }

  [[nodiscard]] SAMEDRAW_DEVICE static bool gave_up() { return false; }

  SAMEDRAW_DEVICE static bool tiles_fit_shared() {
    return fits_shared(team_memory().assignment.vocab_size);
  }

  [[nodiscard]] SAMEDRAW_DEVICE static Scratch scratch() { return scratch_for(tiles_fit_shared()); }

  SAMEDRAW_DEVICE static RowWork& work() { return team_memory().work; }

  [[nodiscard]] SAMEDRAW_DEVICE static Summary summarize(const Row& row, std::int64_t index) {
    return load_summary(row, static_cast<int>(index), tiles_fit_shared());
  }

  SAMEDRAW_DEVICE static float highest(const float* values, int n) { return top_of(values, n); }
  SAMEDRAW_DEVICE static void refresh(const Row& row, const std::uint32_t* stale, float* tile_max) {
    tiles_fit_shared() && is_regular(row.data, row.size)
        ? refresh_tiles<Rows::kRegular>(row, stale, tile_max)
        : refresh_tiles<Rows::kAny>(row, stale, tile_max);
  }
  template <class Term>
  SAMEDRAW_DEVICE static Sums<Term> sum_terms(const Row& row, const Band& band, const Term& term) {
    if constexpr (std::is_same_v<Term, CountTerm>) {
      return {count_band(row, band, nullptr)};
    } else {
      Sums<Term> sums{};
      return cached_sums(row, band, term, sums) ? sums : sum_band(row, all_tiles(row), band, term);
    }
  }
  SAMEDRAW_DEVICE static Extent extent(const Row& row, const Band& band) {
    return band_extent(row, band);
  }
  SAMEDRAW_DEVICE static int collect(const Row& row, const Band& band, Key* keys, int room) {
    return collect_band(row, band, keys, room);
  }
  SAMEDRAW_DEVICE static int write_bitmap(const Row& row, const Band& band, std::uint32_t* bitmap) {
    return static_cast<int>(count_band(row, band, bitmap));
  }
  template <class N>
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const DrawWith<N>& draw,
                                  Key best) {
    return draw_in_band(row, band, draw, tile_noise(), best);
  }
  SAMEDRAW_DEVICE static Cut select(const Key* keys, int size, const Ranking& ranking, Mass need) {
    return select_in_list(keys, size, ranking, need);
  }
  SAMEDRAW_DEVICE static void sort(Key* keys, int size) { sort_keys(keys, size); }

 protected:
  // `in_shared` is `tiles_fit_shared()`.
  [[nodiscard]] SAMEDRAW_DEVICE static Scratch scratch_for(bool in_shared) {
    TeamMemory& memory = team_memory();
    const Workspace& workspace = memory.workspace;
    const unsigned own = block_index();
    return {.list = memory.list.data(),
            .spare = memory.spare.data(),
            .tile_max = in_shared ? memory.tile_max.data() : workspace.tile_max[own],
            .stale = in_shared ? memory.stale.data() : workspace.stale[own],
            .allowed = workspace.allowed[own],
            .touched = workspace.touched[own],
            .repeated = workspace.repeated[own],
            .edited = workspace.edited[own],
            .long_list = workspace.long_list[own],
            .match_lengths = reinterpret_cast<std::uint32_t*>(workspace.long_list[own])};
  }

  [[nodiscard]] SAMEDRAW_DEVICE static Summary load_summary(const Row& row, int index,
                                                            bool in_shared) {
    TeamMemory& memory = team_memory();
    const RowSummary summary = summary_of(index);
    const bool noisy = memory.assignment.has_noise;
    const int strips = strips_for(row.size);
    // The totals stay if the fast path gave up on this same row.
    const bool is_new = memory.summarized_row != index;
    const bool summed = memory.assignment.has_raw_total;
    const bool masked = memory.assignment.has_masks;
    __syncthreads();
    if (is_new && thread_index() == 0) {
      memory.num_totals = 0;
      memory.bracket.band = Band::nothing();
      memory.summarized_row = index;
    }
    wait_for_previous_launch();

    // Every load is issued before the first is used.
    Sums<DepthTerm> total{};
    if (summed) total = summary.partial_results().totals[0];
    std::uint32_t nans = thread_index() < strips ? summary.strip_nans()[thread_index()] : 0;
    float top = -kInfinity;
    if (in_shared) {
      top = copy_tiles(summary, noisy, strips * kStripTiles);
    } else {
      SAMEDRAW_NO_UNROLL
      for (int strip = thread_index() + kThreads; strip < strips; strip += kThreads)
        nans += summary.strip_nans()[strip];
      SAMEDRAW_NO_UNROLL
      for (int strip = thread_index(); strip < strips && summed; strip += kThreads)
        top = fmaxf(top, summary.strip_max()[strip]);
    }
    nans = Add::warp(nans);
    const std::uint32_t own_top = Max::warp(ordinal(top));
    auto& partials = memory.block.partials;
    if (lane_index() == 0) {
      partials[0][warp_index()] = nans;
      partials[1][warp_index()] = own_top;
    }
    __syncthreads();
    nans = Add::warp(partial_of<std::uint32_t>(0));
    top = from_ordinal(Max::warp(partial_of<std::uint32_t>(1)));
    const float* tile_max = in_shared ? memory.raw_tile_max.data() : summary.tile_max();
    if (thread_index() == 0) {  // a barrier follows before these are read
      memory.raw_top = top;
      if (summed && is_new && has_total(top)) {
        memory.totals[0] = {tile_max, top, 1, memory.entry.plan.entropy ? 2 : 1, total};
        memory.num_totals = 1;
      }
    }
    return {tile_max, static_cast<int>(nans), masked ? summary.masked_tile_max() : nullptr};
  }

 private:
  SAMEDRAW_DEVICE static const float* tile_noise() {
    const TeamMemory& memory = team_memory();
    if (!memory.assignment.has_noise) return nullptr;
    return tiles_fit_shared() ? memory.tile_noise.data()
                              : summary_of(memory.summarized_row).tile_noise();
  }

  // Brings the arrays by tile into shared memory, and returns the largest of this thread's maxima.
  SAMEDRAW_DEVICE static float copy_tiles(const RowSummary& summary, bool noisy, int tiles) {
    TeamMemory& memory = team_memory();
    const auto unknown = bits_as<std::uint32_t>(Draw::most_noise(0));
    float top = -kInfinity;
    SAMEDRAW_NO_UNROLL
    for (int first = 4 * thread_index(); first < tiles; first += 8 * kThreads) {
      const std::array places = {first, lesser(first + 4 * kThreads, tiles - 4)};
      std::array<uint4, 2> maxima;
      std::array<uint4, 2> noise;
      SAMEDRAW_UNROLL
      for (int i = 0; i < 2; ++i) {
        maxima[i] = *reinterpret_cast<const uint4*>(summary.tile_max() + places[i]);
        noise[i] = {unknown, unknown, unknown, unknown};
        if (noisy) noise[i] = *reinterpret_cast<const uint4*>(summary.tile_noise() + places[i]);
      }
      SAMEDRAW_UNROLL
      for (int i = 0; i < 2; ++i) {
        for (const std::uint32_t word : {maxima[i].x, maxima[i].y, maxima[i].z, maxima[i].w})
          top = fmaxf(top, bits_as<float>(word));
        if (first + i * 4 * kThreads >= tiles) continue;
        *reinterpret_cast<uint4*>(&memory.raw_tile_max[places[i]]) = maxima[i];
        *reinterpret_cast<uint4*>(&memory.tile_noise[places[i]]) = noise[i];
      }
    }
    return top;
  }
};

}  // namespace samedraw::cuda
