// A Team's passes over a row (see sampling/row/team.h).
#pragma once

#include "sampling/cuda/primitives/scan.h"
#include "sampling/row/draw.h"

namespace samedraw::cuda {

SAMEDRAW_DEVICE TileRange all_tiles(const Row& row) { return {0, row.tiles()}; }

template <Rows kRows>
SAMEDRAW_OUTLINE void refresh_tiles(Row row, const std::uint32_t* stale, float* tile_max) {
  if (kRows != Rows::kAny) {
    assume_shared(stale);
    assume_shared(tile_max);
  }
  scan_tiles<kRows>(
      row, all_tiles(row), [&](int tile) { return stale[tile] != 0; },
      [&](const Segment& x, int id) {
        const float highest = tile_maximum(x, id < row.size ? kWholeSegment : 0);
        if (id % kTileSize == 0 && id < row.size) tile_max[id / kTileSize] = highest;
      });
  __syncthreads();
}

// Whether the mass of a row with this top is found by a sum.
SAMEDRAW_DEVICE bool has_total(float top) { return fabsf(top) != kInfinity; }

// Adds terms_of(i) for each token of a segment.
template <class Term, class F>
SAMEDRAW_DEVICE void add_terms(const Term& term, float tile_max, Sums<Term>& sums, F terms_of) {
  std::array<Segment, Term::size> terms;
  SAMEDRAW_UNROLL
  for (int i = 0; i < kSegment; ++i) {
    const auto values = terms_of(i);
    SAMEDRAW_UNROLL
    for (int n = 0; n < Term::size; ++n) terms[n][i] = values[n];
  }
  // Converting to 64 bits is slow on all but data-centre GPUs, and most tiles do not need it.
  const bool small =
      !kQuickWideConversion && __ballot_sync(kAllLanes, !term.small(tile_max, 28)) == 0;
  SAMEDRAW_UNROLL
  for (int n = 0; n < Term::size; ++n) {
    if (small) {
      std::uint32_t sum = 0;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) sum += static_cast<std::int32_t>(terms[n][i]);
      sums[n] += sum;
    } else {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i) sums[n] += truncate_term(terms[n][i]);
    }
  }
}

template <class Term>
SAMEDRAW_DEVICE void add_terms(const BandSegment& segment, const Term& term, Sums<Term>& sums) {
  add_terms(term, segment.tile_max, sums, [&](int i) {
    const auto values = term(segment.x[i]);
    return segment.inside(i) ? values : decltype(values){};
  });
}

template <class Term>
SAMEDRAW_OUTLINE Sums<Term> sum_band(Row row, TileRange range, Band band, Term term) {
  Sums<Term> sums{};
  const auto add = [&](const BandSegment& segment) { add_terms(segment, term, sums); };
  if constexpr (std::is_same_v<Term, MassTerm>) {
    scan_wide_band(row, range, band, add);
  } else {
    scan_band(row, range, band, add);
  }
  return reduce<Add>(sums);
}

// A `MassTerm` or `DepthTerm` over a range of a regular row that has no edits. Nearly every tile
// has some mass, so this reads them in order and lists none.
template <DType kType, class Term>
SAMEDRAW_DEVICE Sums<Term> sum_unedited(Row row, TileRange range, const Term& term) {
  const SegmentReader<true> reader(row.data, kType, row.size);
  const int end = lesser(range.end * kTileSize, row.size);
  Sums<Term> sums{};
  Fetched fetched{};
  int id = range.begin * kTileSize + thread_index() * kSegment;
  reader.fetch(id, fetched);
  __syncthreads();
  SAMEDRAW_NO_UNROLL
  for (; id - lane_index() * kSegment < end; id += kThreads * kSegment) {
    const Segment x = reader.decode(fetched);
    reader.fetch(id + kThreads * kSegment, fetched);
    BandSegment segment =
        BandSegment::of(row, x, id, [&](int /*tile*/) { return term.scale.floor; });
    if (id >= end) segment.lowest = __builtin_nanf("");
    add_terms(segment, term, sums);
  }
  return reduce<Add>(sums);
}

template <DType kType, class Term>
SAMEDRAW_OUTLINE Sums<Term> sum_unedited_outlined(Row row, TileRange range, Term term) {
  return sum_unedited<kType>(row, range, term);
}

// Sums a `MassTerm` or `DepthTerm` over the tokens of any row from `term.scale.floor` up.
template <class Term>
SAMEDRAW_DEVICE Sums<Term> sum_from_floor(const Row& row, TileRange range, const Term& term) {
  if (row.is_edited() || !is_regular(row.data, row.size))
    return sum_band(row, range, Band::everything().at_least(term.scale.floor), term);
  if (row.dtype == DType::bfloat16) return sum_unedited<DType::bfloat16>(row, range, term);
  return row.dtype == DType::float32 ? sum_unedited_outlined<DType::float32>(row, range, term)
                                     : sum_unedited_outlined<DType::float16>(row, range, term);
}

// These two need `row` itself to be in shared memory, as those of `RowWork` are.
SAMEDRAW_HOT_OUTLINE Mass mass_in(const Row& row, TileRange range, Scale scale) {
  assume_shared(&row);
  return sum_from_floor(row, range, MassTerm{scale})[0];
}

SAMEDRAW_OUTLINE inline Sums<DepthTerm> depths_in(const Row& row, TileRange range, Scale scale) {
  assume_shared(&row);
  return sum_from_floor(row, range, DepthTerm{scale});
}

// Also sets the tokens' bits in a cleared `bitmap`, unless that is null.
SAMEDRAW_OUTLINE inline std::uint32_t count_band(Row row, Band band, std::uint32_t* bitmap) {
  using SegmentBits [[gnu::may_alias]] = std::uint16_t;
  std::uint32_t count = 0;
  scan_wide_band(row, all_tiles(row), band, [&](const BandSegment& segment) {
    const std::uint32_t members = segment.members();
    count += __popc(members);
    if (bitmap != nullptr && members != 0)
      reinterpret_cast<SegmentBits*>(bitmap)[segment.id / kSegment] =
          static_cast<std::uint16_t>(members);
  });
  return reduce<Add>(count);
}

SAMEDRAW_OUTLINE inline Extent band_extent(Row row, Band band) {
  Extent own{kInfinity, -kInfinity};
  scan_band(row, all_tiles(row), band, [&](const BandSegment& segment) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegment; ++i) {
      const float x = segment.x[i];
      if (segment.inside(i)) own = {fminf(own.lowest, x), fmaxf(own.highest, x)};
    }
  });
  const auto ends = reduce<Max>(std::array{~ordinal(own.lowest), ordinal(own.highest)});
  return {from_ordinal(~ends[0]), from_ordinal(ends[1])};
}

// Adds a segment's `members` to `TeamMemory::num_found`, and to `keys` while there is room.
SAMEDRAW_DEVICE void append(const BandSegment& segment, std::uint32_t members, Key* keys,
                            int room) {
  if (members == 0) return;
  const auto count = static_cast<std::uint32_t>(__popc(members));
  std::uint32_t place = atomicAdd(&team_memory().num_found, count);
  if (place + count > static_cast<std::uint32_t>(room)) return;
  for_each_bit(members,
               [&](int i) { keys[place++] = make_key(pick(segment.x, i), segment.id + i); });
}

SAMEDRAW_OUTLINE inline int collect_band(Row row, Band band, Key* keys, int room) {
  std::uint32_t& found = team_memory().num_found;
  __syncthreads();
  if (thread_index() == 0) found = 0;
  scan_wide_band(row, all_tiles(row), band, [&](const BandSegment& segment) {
    append(segment, segment.members(), keys, room);
  });
  __syncthreads();
  return static_cast<int>(found);
}

// Drops the `members` of a segment whose hash is too high for them to score `goal` in the draw.
// With two or fewer it keeps them, since scoring them costs less.
template <class N>
SAMEDRAW_DEVICE std::uint32_t contenders(const BandSegment& segment, std::uint32_t members,
                                         const DrawWith<N>& draw, float goal) {
  if (__popc(members) <= 2) return members;
  const std::uint64_t limit = draw.hash_limit(segment.tile_max, last_key(goal));
  if (limit == 0) return 0;
  std::uint32_t low_hashes = 0;
  SAMEDRAW_NO_UNROLL
  for (int first = 0; first < kSegment; first += 4) {
    const auto hashes = draw.noise.four_hashes(segment.id + first);
    SAMEDRAW_UNROLL
    for (int i = first; i < first + 4; ++i) {
      if (hashes[i - first] <= static_cast<std::uint32_t>(limit - 1)) low_hashes |= 1U << i;
    }
  }
  return members & low_hashes;
}

// Gumbel-max by branch and bound. A tile's maximum and its largest noise bound its best score. The
// first round reads the tiles whose bound is near the highest, and usually finds a score that rules
// out the rest. Otherwise further rounds lower the goal. round(goal, best) must return the larger
// of `best` and every score that reaches `goal`.
template <class N, class Round>
SAMEDRAW_DEVICE Key draw_in_rounds(const Row& row, const DrawWith<N>& draw, const float* tile_noise,
                                   Key best, Round round) {
  // A tile's highest logit seldom has its lowest hash, so a bound can be ln(128) too high. At a
  // high temperature the logits matter less, and that margin would open a quarter of the tiles.
  const float margin = draw.scale.temperature > 2 ? 3.5F : 6;
  float goal = value_of(best);
  if (tile_noise != nullptr) {
    const float bound = Block::highest_of(row.tiles(), [&, tile_max = row.tile_max](int tile) {
      return draw.most_score(tile_max[tile], tile_noise[tile]);
    });
    goal = fmaxf(goal, bound - margin);
  }
  SAMEDRAW_NO_UNROLL
  for (;; goal = fmaxf(value_of(best), goal - margin)) {
    best = round(goal, best);
    if (value_of(best) >= goal) return best;
  }
}

// The draw over a band. A warp's lanes share their best score as they go, which skips more tokens
// and cannot change the result.
template <class N>
SAMEDRAW_OUTLINE Key draw_in_band(Row row, Band band, DrawWith<N> draw, const float* tile_noise,
                                  Key opening) {
  return draw_in_rounds(row, draw, tile_noise, opening, [&](float goal, Key best) {
    const auto least = [&](int tile) {
      return draw.least_logit(tile_noise != nullptr ? tile_noise[tile] : Draw::most_noise(0), goal);
    };
    scan_band(row, all_tiles(row), band, least, [&](const BandSegment& segment) {
      for_each_bit(contenders(segment, segment.members(), draw, goal), [&](int i) {
        const int id = segment.id + i;
        best = draw.better_of(best, pick(segment.x, i) + 0.0F, id, draw.noise.hash(id));
      });
      const Key shared = Key{Max::warp(static_cast<std::uint32_t>(best >> 32))} << 32;
      best = greater(best, shared);
      goal = fmaxf(goal, value_of(shared));
    });
    return reduce<Max>(best);
  });
}

}  // namespace samedraw::cuda
