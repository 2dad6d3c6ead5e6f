// Walks over some of a row's tiles. The block first lists the tiles to open, so that its warps
// share them evenly and a peaked row costs one round trip to memory.
#pragma once

#include "sampling/cuda/octet.h"
#include "sampling/cuda/team_memory.h"
#include "sampling/limits.h"

namespace samedraw::cuda {

static_assert(kMaxVocabSize / kTileSize <= UINT16_MAX, "open_tiles holds 16 bits");

// An octet on its way from memory, with its words of the row's bitmaps.
struct Pending {
  int id;
  Fetched fetched;
  std::uint32_t allowed;
  std::uint32_t touched;

  // With no tile, it stands for tokens past the row's end.
  SAMEDRAW_DEVICE static Pending start(const Row& row, int tile, bool has_tile) {
    const int id = tile * kTileSize + thread_index() % kTileLanes * kOctet;
    return {id, fetch(row, id), has_tile && row.allowed != nullptr ? row.allowed[id >> 5] : ~0U,
            has_tile && row.touched != nullptr ? row.touched[id >> 5] : 0U};
  }

  // `Row::at` for each token, except that the caller's NaN and -0 are still there.
  [[nodiscard]] SAMEDRAW_DEVICE Octet finish(const Row& row) const {
    Octet x = decode(row, id, fetched);
    const std::uint32_t banned = ~allowed >> (id & 31) & 0xffU;
    const std::uint32_t changed = touched >> (id & 31) & 0xffU;
    if ((banned | changed) == 0) return x;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if ((changed >> i & 1) != 0) x[i] = row.edited[id + i];
      if ((banned >> i & 1) != 0) x[i] = -kInfinity;
    }
    return x;
  }
};

// Calls visit(octet, first id) for the tiles that `wanted`, with whole warps in step. Half a warp
// that has no tile gets -inf at ids past the row's end. Starts with a barrier.
template <class Wanted, class Visit>
SAMEDRAW_DEVICE void scan_tiles(const Row& row, Wanted wanted, Visit visit) {
  constexpr int kInFlight = 4;
  constexpr int kTilesAtOnce = kThreads / kTileLanes;
  auto& open_tiles = team_memory().open_tiles;
  const int tiles = row.tiles();
  for (int begin = 0; begin < tiles; begin += kNearTiles) {
    const Tickets tickets;
    Block::share(lesser(tiles - begin, kNearTiles), [&](int i) {
      if (wanted(begin + i)) open_tiles[tickets.take()] = static_cast<std::uint16_t>(begin + i);
    });
    const int count = tickets.close();

    for (int place = warp_index() * (kLanes / kTileLanes); place < count;) {
      std::array<Pending, kInFlight> pending;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int own = place + i * kTilesAtOnce + lane_index() / kTileLanes;
        pending[i] = Pending::start(row, own < count ? open_tiles[own] : tiles, own < count);
      }
      // Shifting the queue keeps it in registers with one copy of the visitor's code.
      SAMEDRAW_NO_UNROLL
      for (int i = 0; i < kInFlight && place < count; ++i, place += kTilesAtOnce) {
        visit(pending[0].finish(row), pending[0].id);
        SAMEDRAW_UNROLL
        for (int j = 1; j < kInFlight; ++j) pending[j - 1] = pending[j];
      }
    }
  }
}

// An octet, and which of its tokens are in a band.
struct BandOctet {
  Octet x;
  int id;
  float tile_max;
  float lowest;
  float highest;

  [[nodiscard]] SAMEDRAW_DEVICE bool inside(int i) const {
    return lowest <= x[i] && x[i] <= highest;
  }
};

struct DoNothing {
  SAMEDRAW_DEVICE void operator()() const {}
};

// Calls visit(BandOctet) wherever the band may have tokens. Starts with a barrier. Half a warp may
// have nothing to visit, but all of it calls `in_step` first.
template <class Visit, class InStep = DoNothing>
SAMEDRAW_DEVICE void scan_band(const Row& row, const Band& band, Visit visit, InStep in_step = {}) {
  // Ids matter only to ties with the band's ends, and only in the octets that hold those ends'
  // ids. Anywhere else two comparisons of floats decide.
  const auto lo = static_cast<std::uint32_t>(band.lo >> 32);
  const auto hi = static_cast<std::uint32_t>(band.hi >> 32);
  const std::uint32_t lo_octet = ~static_cast<std::uint32_t>(band.lo) / kOctet;
  const std::uint32_t hi_octet = ~static_cast<std::uint32_t>(band.hi) / kOctet;
  const auto wanted = [&](int tile) { return row.tile_max[tile] >= from_ordinal(lo); };
  scan_tiles(row, wanted, [&](Octet x, int id) {
    in_step();
    if (id >= row.size) return;
    const std::uint32_t octet = static_cast<std::uint32_t>(id) / kOctet;
    if (octet == lo_octet || octet == hi_octet) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        if (!band.contains(make_key(x[i], id + i))) x[i] = -kInfinity;
      }
    }
    visit(BandOctet{x, id, row.tile_max[id / kTileSize],
                    from_ordinal(octet <= lo_octet ? lo : lo + 1),
                    from_ordinal(octet >= hi_octet ? hi : hi - 1)});
  });
}

}  // namespace samedraw::cuda
