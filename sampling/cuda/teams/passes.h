// The passes that use every token that they read: sums, extents and tile maxima.
#pragma once

#include "sampling/cuda/primitives/scan.h"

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
    BandSegment segment = BandSegment::of(row, x, id, term.scale.floor);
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
SAMEDRAW_OUTLINE inline Mass mass_in(const Row& row, TileRange range, Scale scale) {
  assume_shared(&row);
  return sum_from_floor(row, range, MassTerm{scale})[0];
}

SAMEDRAW_OUTLINE inline Sums<DepthTerm> depths_in(const Row& row, TileRange range, Scale scale) {
  assume_shared(&row);
  return sum_from_floor(row, range, DepthTerm{scale});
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

}  // namespace samedraw::cuda
