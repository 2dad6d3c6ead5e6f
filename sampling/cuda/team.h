// The CUDA Team: one thread block, with its working memory.
#pragma once

#include "sampling/cuda/list_select.h"
#include "sampling/cuda/passes.h"
#include "sampling/cuda/sort.h"
#include "sampling/cuda/summary.h"

namespace samedraw::cuda {

SAMEDRAW_OUTLINE inline void summarize_row(Row row, float* tile_max, std::int32_t* strip_nans) {
  __syncthreads();
  // With only eight warps on the multiprocessor, each must keep two strips in flight.
  const int strips = strips_for(row.size);
  for (int index = warp_index(); index < strips; index += 2 * kWarps) {
    const Strip first(row, index);
    const Strip second(row, index + kWarps);
    first.summarize(tile_max, strip_nans);
    if (index + kWarps < strips) second.summarize(tile_max, strip_nans);
  }
}

class BlockTeam : public Block {
 public:
  static constexpr int kListSize = kListKeys;

  // With `summarized`, the previous launch writes every row's summary and may still be running.
  SAMEDRAW_DEVICE BlockTeam(const Workspace& workspace, int vocab_size, bool summarized)
      : near_(tiles_for(vocab_size) <= kNearTiles), summarized_(summarized) {
    copy(team_memory().workspace, workspace);
  }

  [[nodiscard]] SAMEDRAW_DEVICE Scratch scratch() const {
    TeamMemory& memory = team_memory();
    const Workspace& far = memory.workspace;
    const unsigned own = blockIdx.x;
    return {.list = memory.list.data(),
            .spare = memory.spare.data(),
            .tile_max = near_ ? memory.tile_max.data() : far.tile_max[own],
            .stale = near_ ? memory.stale.data() : far.stale[own],
            .allowed = far.allowed[own],
            .touched = far.touched[own],
            .edited = far.edited[own],
            .long_list = far.long_list[own],
            .marks = reinterpret_cast<std::uint32_t*>(far.long_list[own])};
  }

  // One round trip to memory, in place of one for each field as the pipeline comes to it.
  SAMEDRAW_DEVICE static const Slot& keep_near(const Slot& slot) {
    copy(team_memory().slot, slot);
    return team_memory().slot;
  }

  [[nodiscard]] SAMEDRAW_DEVICE Summary summarize(const Row& row, std::int64_t index) const {
    TeamMemory& memory = team_memory();
    const std::int64_t slice = summarized_ ? index : std::int64_t{blockIdx.x};
    float* tile_max = memory.workspace.raw_tile_max[slice];
    std::int32_t* strip_nans = memory.workspace.strip_nans[slice];
    if (!summarized_) summarize_row(row, tile_max, strip_nans);
    wait_for_previous_launch();
    __syncthreads();

    // Every load is issued before the first is used.
    constexpr int kLoads = kNearTiles / kThreads;
    const int tiles = near_ ? row.tiles() : 0;
    std::array<float, kLoads> loaded;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int tile = i * kThreads + thread_index();
      loaded[i] = tile < tiles ? tile_max[tile] : 0;
    }
    std::uint64_t nans = 0;
    share(strips_for(row.size),
          [&](int strip) { nans += static_cast<std::uint32_t>(strip_nans[strip]); });
    SAMEDRAW_UNROLL
    for (int i = 0; i < kLoads; ++i) memory.raw_tile_max[i * kThreads + thread_index()] = loaded[i];
    return {near_ ? memory.raw_tile_max.data() : tile_max, static_cast<int>(reduce<Add>(nans))};
  }

  SAMEDRAW_DEVICE static void refresh(const Row& row, const std::uint32_t* stale, float* tile_max) {
    refresh_tiles(row, stale, tile_max);
  }
  template <class Term>
  SAMEDRAW_DEVICE static Sums<Term> sum_terms(const Row& row, const Band& band, const Term& term) {
    return sum_band(row, band, term);
  }
  SAMEDRAW_DEVICE static Extent extent(const Row& row, const Band& band) {
    return band_extent(row, band);
  }
  SAMEDRAW_DEVICE static int collect(const Row& row, const Band& band, Key* keys, int room) {
    return collect_band(row, band, keys, room);
  }
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const Draw& draw, Key best) {
    return draw_in_band(row, band, draw, best);
  }
  SAMEDRAW_DEVICE static Cut select(const Key* keys, int size, const Ruler& ruler, Mass need) {
    return select_in_list(keys, size, ruler, need);
  }
  SAMEDRAW_DEVICE static void sort(Key* keys, int size) { sort_keys(keys, size); }

 private:
  template <class T>
  SAMEDRAW_DEVICE static void copy(T& to, const T& from) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) == 8);
    using Word [[gnu::may_alias]] = std::uint64_t;
    for_each(sizeof(T) / 8, [&](int i) {
      reinterpret_cast<Word*>(&to)[i] = reinterpret_cast<const Word*>(&from)[i];
    });
  }

  bool near_;
  bool summarized_;
};

}  // namespace samedraw::cuda
