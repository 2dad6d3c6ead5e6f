// Where the kernels' scratch memory is. They read this from a fixed address on the device, so that
// a captured launch finds memory that has grown since.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "sampling/rules/choose.h"

namespace samedraw::cuda {

// The first read counts the NaNs of this many tiles together, and estimates their mass.
inline constexpr int kStripTiles = 16;

SAMEDRAW_INLINE int strips_for(int vocab_size) {
  return divide_up(vocab_size, kStripTiles * kTileSize);
}

// With more, starting the blocks would cost more than they save.
inline constexpr int kMostBlocksPerRow = 16;

// How many totals the blocks of a row may share. The raw row's comes first, if there is one.
inline constexpr int kSharedTotals = 2;

// See sampling/cuda/teams/mass_bins.h.
inline constexpr int kMassBins = 1024;

// What the blocks that share a row, or an entry's rows, leave for the last of them to finish. The
// summary launch clears it.
struct alignas(16) PartialResults {
  std::array<Sums<DepthTerm>, kSharedTotals> totals;
  std::uint32_t blocks_done;
  std::uint32_t rows_done;  // in an entry's first row
  Choice choice;

  // A thread clears one total. nvcc would clear the whole struct byte by byte.
  SAMEDRAW_INLINE void clear(int total) {
    totals[total][0] = totals[total][1] = 0;
    (total == 0 ? blocks_done : rows_done) = 0;
  }
};

// A strip's part of an estimated total. See sampling/cuda/first_read/estimate.h.
struct alignas(8) StripMass {
  float sum;
  float exponent;
};

// How many NaNs each of up to four warps has found in a strip.
struct alignas(8) StripNans {
  std::array<std::uint16_t, 4> by_warp;

  [[nodiscard]] SAMEDRAW_INLINE int total() const {
    const auto words = bits_as<std::array<std::uint32_t, 2>>(by_warp);
    const std::uint32_t pairs = words[0] + words[1];
    return static_cast<int>((pairs & 0xffffU) + (pairs >> 16));
  }
};

// The shared memory in which a strip's four warps combine up to three values.
using StripMemory = std::array<std::array<std::uint32_t, 4>, 3>;

// What the summary kernel finds out about one row. The arrays by tile are padded to whole strips.
// The maxima are padded with -inf or another tile's value, so the row's maximum stays right.
class RowSummary {
 public:
  RowSummary() = default;
  SAMEDRAW_INLINE RowSummary(std::byte* base, int vocab_size)
      : base_(base), tiles_(strips_for(vocab_size) * kStripTiles) {}

  static std::size_t bytes(int vocab_size) {
    return sizeof(PartialResults) + std::size_t{4} * strips_for(vocab_size) * (3 * kStripTiles + 5);
  }

  [[nodiscard]] SAMEDRAW_INLINE PartialResults& partial_results() const {
    return *reinterpret_cast<PartialResults*>(base_);
  }
  [[nodiscard]] SAMEDRAW_INLINE float* tile_max() const {
    return reinterpret_cast<float*>(base_ + sizeof(PartialResults));
  }
  // For a row with a grammar mask, `Plan::masked` or `Plan::penalises_prompt`.
  [[nodiscard]] SAMEDRAW_INLINE float* masked_tile_max() const { return tile_max() + tiles_; }
  // Under `Plan::wide_draw` or `wide_marked_draw`: `Draw::most_noise` of the tile's lowest hash.
  [[nodiscard]] SAMEDRAW_INLINE float* tile_noise() const { return masked_tile_max() + tiles_; }
  // Under `Plan::estimated_total`, for the tokens that the masks allow.
  [[nodiscard]] SAMEDRAW_INLINE StripMass* strip_masses() const {
    return reinterpret_cast<StripMass*>(tile_noise() + tiles_);
  }
  [[nodiscard]] SAMEDRAW_INLINE StripNans* strip_nans() const {
    return reinterpret_cast<StripNans*>(strip_masses() + tiles_ / kStripTiles);
  }
  // Under `Plan::raw_total`.
  [[nodiscard]] SAMEDRAW_INLINE float* strip_max() const {
    return reinterpret_cast<float*>(strip_nans() + tiles_ / kStripTiles);
  }

 private:
  std::byte* base_;
  int tiles_;
};

// Equal arrays, one for each row or block.
template <class T>
struct Slices {
  T* data = nullptr;
  std::uint32_t stride = 0;

  SAMEDRAW_INLINE T* operator[](std::uint32_t index) const {
    return data + std::uint64_t{index} * stride;
  }
};

struct Workspace {
  // A `RowSummary` for each row of a launch.
  Slices<std::byte> summaries;
  // For each row that has several blocks, the sum of their histograms. The summary launch clears
  // it.
  Slices<Mass> mass_bins;
  // By block. See `Scratch`.
  Slices<float> tile_max;
  Slices<std::uint32_t> stale;
  Slices<std::uint32_t> allowed;
  Slices<std::uint32_t> touched;
  Slices<std::uint32_t> repeated;
  Slices<float> edited;
  Slices<Key> long_list;
};

// The rows that a series of launches covers: `count` from `first` on. A job with more rows than
// have summaries takes several series. Each samples the entries that start in its first `owned`
// rows.
struct RowRange {
  int first;
  int count;
  int owned;

  [[nodiscard]] SAMEDRAW_INLINE bool owns(int row) const {
    return row >= first && row < first + owned;
  }
};

}  // namespace samedraw::cuda
