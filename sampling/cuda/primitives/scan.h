// Walks over some of a row's tiles. The block first lists the tiles to open, so that its warps
// share them evenly and a peaked row costs few round trips to memory.
#pragma once

#include "samedraw/limits.h"
#include "sampling/cuda/first_read/repetition.h"
#include "sampling/cuda/teams/team_memory.h"

namespace samedraw::cuda {

static_assert(kMaxVocabSize / kTileSize <= UINT16_MAX, "open_tiles holds 16 bits");

// Tiles [begin, end) of a row. What a pass finds in one range merges exactly with another's.
struct TileRange {
  int begin;
  int end;
};

// What a scan may assume of a row.
enum class Rows {
  kAny,
  kShared,   // its arrays by tile are in shared memory
  kRegular,  // that, and `is_regular`
};

SAMEDRAW_DEVICE bool is_short_and_regular(const Row& row) {
  return fits_shared(row.size) && is_regular(row.data, row.size);
}

// Lists the tiles of a range, of at most kSharedTiles, that are `wanted`. Starts with a barrier.
template <class Wanted>
SAMEDRAW_DEVICE int list_tiles(TileRange range, Wanted wanted) {
  constexpr int kAtOnce = 5;
  auto& open_tiles = team_memory().open_tiles;
  const Tickets tickets;
  SAMEDRAW_NO_UNROLL
  for (int first = range.begin; first < range.end; first += kAtOnce * kThreads) {
    std::array<bool, kAtOnce> open;
    int count = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int tile = first + i * kThreads + thread_index();
      open[i] = wanted(lesser(tile, range.end - 1)) & (tile < range.end);
      count += open[i] ? 1 : 0;
    }
    if (count == 0) continue;
    int place = tickets.take(count);
    SAMEDRAW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (open[i])
        open_tiles[place++] = static_cast<std::uint16_t>(first + i * kThreads + thread_index());
    }
  }
  return tickets.close();
}

// A segment on its way from memory, with its words of the row's bitmaps.
template <bool kRegular>
class PendingSegment {
 public:
  SAMEDRAW_DEVICE explicit PendingSegment(const Row& row)
      : row_(row), reader_(row.data, row.dtype, row.size), edited_(row.is_edited()) {}

  // `id` may be past the row's end.
  SAMEDRAW_DEVICE void start(int id) {
    id_ = id;
    reader_.fetch(id, fetched_);
    if (!edited_ || id >= row_.size) return;
    if (row_.allowed != nullptr) allowed_ = row_.allowed[id >> 5];
    if (row_.touched != nullptr) touched_ = row_.touched[id >> 5];
    if (row_.repeated != nullptr) repeated_ = row_.repeated[id >> 5];
  }

  [[nodiscard]] SAMEDRAW_DEVICE int id() const { return id_; }

  // `Row::at` for each token, except that the caller's NaN and -0 are still there.
  [[nodiscard]] SAMEDRAW_DEVICE Segment finish() {
    reader_.align(id_, fetched_);
    Segment x = reader_.decode(fetched_);
    if (!edited_ || id_ >= row_.size) return x;
    if (const std::uint32_t repeated = segment_bits(repeated_, id_); repeated != 0)
      penalise_segment(x, repeated, row_.repetition);
    if (const std::uint32_t changed = segment_bits(touched_, id_); changed != 0) {
      const float* edited = row_.edited + id_;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) {
        if ((changed >> i & 1) != 0) x[i] = edited[i];
      }
    }
    if (const std::uint32_t banned = segment_bits(~allowed_, id_); banned != 0) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) x[i] = (banned >> i & 1) != 0 ? -kInfinity : x[i];
    }
    return x;
  }

 private:
  const Row row_;
  SegmentReader<kRegular> reader_;
  bool edited_;
  int id_ = 0;
  Fetched fetched_{};
  std::uint32_t allowed_ = ~0U;
  std::uint32_t touched_ = 0;
  std::uint32_t repeated_ = 0;
};

// Calls visit(segment, first id) for the `wanted` tiles, with all lanes of a warp together. A lane
// with no tile gets an id past the row's end, and a segment of arbitrary values. Starts with a
// barrier.
template <Rows kRows = Rows::kAny, class Wanted, class Visit>
SAMEDRAW_DEVICE void scan_tiles(const Row& row, TileRange range, Wanted wanted, Visit visit) {
  constexpr int kTilesAtOnce = kThreads / kTileLanes;
  do {
    const int end = kRows == Rows::kAny ? lesser(range.begin + kSharedTiles, range.end) : range.end;
    const int count = list_tiles({range.begin, end}, wanted);
    range.begin = end;
    int place = uniform_in_warp(warp_index()) * kWarpTiles;
    if (place >= count) continue;
    PendingSegment<kRows == Rows::kRegular> pending(row);
    const auto start = [&] {
      const int own = place + lane_index() / kTileLanes;
      const int tile = own < count ? team_memory().open_tiles[own] : kMaxVocabSize / kTileSize;
      pending.start(tile * kTileSize + lane_index() % kTileLanes * kSegment);
    };
    start();
    SAMEDRAW_NO_UNROLL
    while (place < count) {
      const int id = pending.id();
      Segment x = pending.finish();
      place += kTilesAtOnce;
      start();
      visit(x, id);
    }
  } while (kRows == Rows::kAny && range.begin < range.end);
}

// A segment whose tokens above a band are masked, so that a token is in the band if its logit is at
// least `lowest`.
struct BandSegment {
  const Segment& x;
  int id;
  float tile_max;
  float lowest;  // NaN for a segment past the row's end

  // For the band from lowest(tile) up.
  template <class F>
  SAMEDRAW_DEVICE static BandSegment of(const Row& row, const Segment& x, int id, F lowest) {
    const auto tile = static_cast<int>(static_cast<unsigned>(lesser(id, row.size - 1)) / kTileSize);
    return {x, id, row.tile_max[tile], id < row.size ? lowest(tile) : __builtin_nanf("")};
  }

  [[nodiscard]] SAMEDRAW_DEVICE bool inside(int i) const { return x[i] >= lowest; }

  // A bit for each token that is inside.
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t members() const {
    std::uint32_t bits = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i) {
      if (inside(i)) bits |= 1U << i;
    }
    return bits;
  }
};

// Calls visit(BandSegment), with whole warps in step, wherever the band may have tokens of at least
// least(tile). Starts with a barrier.
template <Rows kRows = Rows::kAny, class Least, class Visit>
SAMEDRAW_DEVICE void scan_band(const Row& row, TileRange range, const Band& band, Least least,
                               Visit visit) {
  // Ids matter only to ties with the band's ends. Nearly everywhere, one comparison of floats
  // decides: ties with the low end are inside before its id, and outside after it.
  const float lo = value_of(band.lo);
  const float above_lo = from_ordinal(ordinal(lo) + 1);
  const float hi = value_of(band.hi);
  const float above_hi = from_ordinal(ordinal(hi) + 1);
  const auto lo_id = static_cast<std::uint32_t>(id_of(band.lo));
  const auto hi_id = static_cast<std::uint32_t>(id_of(band.hi));
  const auto wanted = [&](int tile) { return row.tile_max[tile] >= fmaxf(lo, least(tile)); };
  scan_tiles<kRows>(row, range, wanted, [&](Segment& x, int id) {
    const auto first = static_cast<std::uint32_t>(id);
    // `above_lo` is NaN too if the band's low end is +inf.
    const BandSegment segment = BandSegment::of(
        row, x, id, [&](int tile) { return greater(first <= lo_id ? lo : above_lo, least(tile)); });
    if (segment.tile_max > hi || (segment.tile_max == hi && first < hi_id)) {
      const float ceiling = first + kSegment <= hi_id ? hi : above_hi;
      SAMEDRAW_UNROLL
      for (float& value : x) value = value >= ceiling ? -kInfinity : value;
    }
    // The segments in which ties fall on both sides of an end.
    if (lo_id - first < kSegment - 1 || hi_id - first - 1 < kSegment - 1) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) {
        if ((x[i] == hi && first + i < hi_id) || (x[i] == lo && first + i > lo_id))
          x[i] = -kInfinity;
      }
    }
    visit(segment);
  });
}

// The same for the band of all tokens from least(tile) up, in a row that is at least
// `Rows::kShared`.
template <Rows kRows, class Least, class Visit>
SAMEDRAW_DEVICE void scan_from(Row row, TileRange range, Least least, Visit visit) {
  assume_shared(row.tile_max);
  scan_tiles<kRows>(
      row, range, [&](int tile) { return row.tile_max[tile] >= least(tile); },
      [&](const Segment& x, int id) { visit(BandSegment::of(row, x, id, least)); });
}

template <Rows kRows = Rows::kAny, class Visit>
SAMEDRAW_DEVICE void scan_band(const Row& row, TileRange range, const Band& band, Visit visit) {
  scan_band<kRows>(row, range, band, [](int /*tile*/) { return -kInfinity; }, visit);
}

// For the scans that often open most tiles, which are worth a second copy of their code.
template <class Visit>
SAMEDRAW_DEVICE void scan_wide_band(const Row& row, TileRange range, const Band& band,
                                    Visit visit) {
  is_short_and_regular(row) ? scan_band<Rows::kRegular>(row, range, band, visit)
                            : scan_band(row, range, band, visit);
}

}  // namespace samedraw::cuda
