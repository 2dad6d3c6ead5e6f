// Walks over the segments of some of a row's tiles. The block first lists the tiles to open, so
// that its warps share them evenly and a peaked row costs few round trips to memory.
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
  kRegular,  // see `is_short_and_regular`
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
  float tile_max;
  float lowest;  // NaN for a segment past the row's end

  SAMEDRAW_DEVICE static BandSegment of(const Row& row, const Segment& x, int id, float lowest) {
    const auto tile = static_cast<int>(static_cast<unsigned>(lesser(id, row.size - 1)) / kTileSize);
    return {x, row.tile_max[tile], id < row.size ? lowest : __builtin_nanf("")};
  }

  [[nodiscard]] SAMEDRAW_DEVICE bool inside(int i) const { return x[i] >= lowest; }
};

// A band's ends as floats. Ids matter only to ties with them, so nearly everywhere one comparison
// decides: ties with the low end are inside before its id, and outside after it.
struct BandEnds {
  float lo, hi;
  std::uint32_t lo_id, hi_id;

  SAMEDRAW_DEVICE explicit BandEnds(const Band& band)
      : lo(value_of(band.lo)),
        hi(value_of(band.hi)),
        lo_id(id_of(band.lo)),
        hi_id(id_of(band.hi)) {}

  // The methods below are about a run of `count` tokens that starts at id `first`. Its lowest logit
  // that may be inside, which is NaN if that would be above +inf.
  [[nodiscard]] SAMEDRAW_DEVICE float lowest(std::uint32_t first) const {
    return first <= lo_id ? lo : from_ordinal(ordinal(lo) + 1);
  }
  // Whether it may have tokens above the band, and the logit from which they are.
  [[nodiscard]] SAMEDRAW_DEVICE bool is_below(float highest, std::uint32_t first) const {
    return (highest > hi) | ((highest == hi) & (first < hi_id));
  }
  [[nodiscard]] SAMEDRAW_DEVICE float ceiling(std::uint32_t first, std::uint32_t count) const {
    return first + count <= hi_id ? hi : from_ordinal(ordinal(hi) + 1);
  }
  // Whether its ties fall on both sides of an end.
  [[nodiscard]] SAMEDRAW_DEVICE bool splits(std::uint32_t first, std::uint32_t count) const {
    return (lo_id - first < count - 1) | (hi_id - first - 1 < count - 1);
  }
};

// Calls visit(BandSegment), with whole warps in step, wherever the band may have tokens. Starts
// with a barrier.
template <Rows kRows = Rows::kAny, class Visit>
SAMEDRAW_DEVICE void scan_band(const Row& row, TileRange range, const Band& band, Visit visit) {
  const BandEnds ends(band);
  const auto wanted = [&](int tile) { return row.tile_max[tile] >= ends.lo; };
  scan_tiles<kRows>(row, range, wanted, [&](Segment& x, int id) {
    const auto first = static_cast<std::uint32_t>(id);
    const BandSegment segment = BandSegment::of(row, x, id, ends.lowest(first));
    if (ends.is_below(segment.tile_max, first)) {
      const float ceiling = ends.ceiling(first, kSegment);
      SAMEDRAW_UNROLL
      for (float& value : x) value = value >= ceiling ? -kInfinity : value;
    }
    if (ends.splits(first, kSegment)) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) {
        if ((x[i] == ends.hi && first + i < ends.hi_id) ||
            (x[i] == ends.lo && first + i > ends.lo_id))
          x[i] = -kInfinity;
      }
    }
    visit(segment);
  });
}

// For the scans that often open most tiles, which are worth a second copy of their code.
template <class Visit>
SAMEDRAW_DEVICE void scan_wide_band(const Row& row, TileRange range, const Band& band,
                                    Visit visit) {
  is_short_and_regular(row) ? scan_band<Rows::kRegular>(row, range, band, visit)
                            : scan_band(row, range, band, visit);
}

}  // namespace samedraw::cuda
