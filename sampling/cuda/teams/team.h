// The CUDA Team: one thread block. All of its state is in shared memory.
#pragma once

#include "sampling/cuda/primitives/list_select.h"
#include "sampling/cuda/primitives/sort.h"
#include "sampling/cuda/teams/shared_row.h"
#include "sampling/cuda/teams/sieve.h"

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
  // It copies all that the pipeline reads to shared memory: the job to `copy`, and for a step the
  // row's `entry` and its request. While those loads are in flight, one thread calls assignment().
  // A barrier must separate this from the work on an earlier row.
  template <class Job, class F>
  SAMEDRAW_DEVICE static void assign(const Job& job, Job& copy, const Workspace& workspace,
                                     F assignment, const Slots& slots = {},
                                     const Entry* entry = nullptr) {
    constexpr bool kHasEntry = !std::is_same_v<Job, ScoreJob>;
    TeamMemory& memory = team_memory();
    const int slot = kHasEntry ? entry->slot : -1;
    const Word of_entry = kHasEntry ? word_of(*entry) : 0;
    const Word of_workspace = word_of(workspace);
    const Word of_job = word_of(job);
    if (thread_index() == kThreads - 1 - kLanes) {
      memory.block.tickets = memory.num_queued = memory.num_found = 0;
      memory.summarized_row = -1;
      memory.gave_up = false;
      forget_row(true);
    }
    if (is_last_thread()) memory.assignment = assignment();
    const Word of_slot = slot >= 0 ? word_of(slots.slots[slot]) : 0;
    const Word of_state = slot >= 0 ? word_of(slots.states[slot]) : 0;
    set_word(copy, of_job);
    set_word(memory.workspace, of_workspace);
    set_word(memory.entry, of_entry);
    set_word(memory.slot, of_slot);
    set_word(memory.state, of_state);
    __syncthreads();
  }

  [[nodiscard]] SAMEDRAW_DEVICE static bool gave_up() { return false; }

  SAMEDRAW_DEVICE static bool tiles_fit_shared() {
    return fits_shared(team_memory().assignment.vocab_size);
  }

  [[nodiscard]] SAMEDRAW_DEVICE static Scratch scratch() { return scratch_for(tiles_fit_shared()); }

  SAMEDRAW_DEVICE static RowWork& work() { return team_memory().work; }

  SAMEDRAW_DEVICE static void start_row(const RowWork& work) {
    // The totals stay if the fast path gave up on this same row.
    const bool is_new = team_memory().summarized_row != work.index;
    once([&] { forget_row(is_new); });
    load_summary(work, tiles_fit_shared(), is_new);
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
      return {static_cast<std::uint64_t>(count_band<false>(row, band, nullptr))};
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
    return count_band<false>(row, band, bitmap);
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

  // `start_row`, after `forget_row` and a barrier.
  SAMEDRAW_DEVICE static void load_summary(RowWork work, bool in_shared, bool is_new) {
    TeamMemory& memory = team_memory();
    const Assignment own = memory.assignment;
    const RowSummary summary = summary_of(work.index);
    const int strips = strips_for(own.vocab_size);
    const float* tile_max = in_shared ? memory.raw_tile_max.data() : summary.tile_max();
    wait_for_previous_launch();

    // Every load is issued before the first is used.
    TileCopy copy(summary, own.has_noise, in_shared ? strips * kStripTiles : 0);
    Sums<DepthTerm> total{};
    if (own.has_raw_total) total = summary.partial_results().totals[0];
    StripNans nans{};
    if (thread_index() < strips) nans = summary.strip_nans()[thread_index()];
    if (is_last_thread()) {
      work.set_summary({tile_max, 0, own.has_masks ? summary.masked_tile_max() : nullptr,
                        own.has_masks && memory.entry.plan.penalises_prompt});
      memory.work = work;
      memory.summarized_row = work.index;
    }
    float top = copy.finish();
    int num_nans = nans.total();
    if (!in_shared) {
      SAMEDRAW_NO_UNROLL
      for (int strip = thread_index() + kThreads; strip < strips; strip += kThreads)
        num_nans += summary.strip_nans()[strip].total();
      SAMEDRAW_NO_UNROLL
      for (int strip = thread_index(); strip < strips && own.has_raw_total; strip += kThreads)
        top = fmaxf(top, summary.strip_max()[strip]);
    }
    const std::uint32_t highest = Max::warp(ordinal(top));
    if (lane_index() == 0) atomicMax(for_own_atomic(memory.raw_top), highest);
    if (__syncthreads_count(num_nans) != 0) {
      atomicAdd(&memory.work.summary.num_nans, num_nans);
      __syncthreads();
    }
    if (!own.has_raw_total || !is_new) return;
    top = from_ordinal(memory.raw_top);
    if (thread_index() == 0 && has_total(top)) {
      memory.totals[0] = {tile_max, top, 1, memory.entry.plan.entropy ? 2 : 1, total};
      memory.num_totals = 1;
    }
    __syncthreads();
  }

  SAMEDRAW_DEVICE static const float* tile_noise() {
    const TeamMemory& memory = team_memory();
    if (!memory.assignment.has_noise) return nullptr;
    return tiles_fit_shared() ? memory.tile_noise.data()
                              : summary_of(memory.summarized_row).tile_noise();
  }

 private:
  // For one thread.
  SAMEDRAW_DEVICE static void forget_row(bool with_totals) {
    TeamMemory& memory = team_memory();
    memory.raw_top = 0;
    if (!with_totals) return;
    memory.num_totals = 0;
    memory.bracket.band = Band::nothing();
  }

  // Brings the arrays by tile into shared memory. The constructor starts the loads.
  class TileCopy {
   public:
    SAMEDRAW_DEVICE TileCopy(const RowSummary& summary, bool noisy, int tiles)
        : noisy_(noisy), tiles_(tiles) {
      const std::uint32_t none = minus_infinities(DType::float32);
      SAMEDRAW_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        maxima_[i] = {none, none, none, none};
        if (has(i)) maxima_[i] = reinterpret_cast<const uint4*>(summary.tile_max())[place(i)];
        if (has(i) & noisy)
          noise_[i] = reinterpret_cast<const uint4*>(summary.tile_noise())[place(i)];
      }
    }

    // Returns the largest of this thread's maxima.
    SAMEDRAW_DEVICE float finish() {
      TeamMemory& memory = team_memory();
      float top = -kInfinity;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const auto [a, b, c, d] = bits_as<std::array<float, 4>>(maxima_[i]);
        top = fmaxf(top, fmaxf(fmaxf(a, b), fmaxf(c, d)));
        if (has(i)) reinterpret_cast<uint4*>(memory.raw_tile_max.data())[place(i)] = maxima_[i];
        if (has(i) & noisy_)
          reinterpret_cast<uint4*>(memory.tile_noise.data())[place(i)] = noise_[i];
      }
      return top;
    }

   private:
    static constexpr int kVectors = (kSharedTiles / 4 + kThreads - 1) / kThreads;

    SAMEDRAW_DEVICE static int place(int i) { return i * kThreads + thread_index(); }
    [[nodiscard]] SAMEDRAW_DEVICE bool has(int i) const { return 4 * place(i) < tiles_; }

    bool noisy_;
    int tiles_;
    std::array<uint4, kVectors> maxima_;
    std::array<uint4, kVectors> noise_{};
  };
};

}  // namespace samedraw::cuda
