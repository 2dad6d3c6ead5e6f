// The one full read of the logits: each tile's maximum, and how many NaNs there are. Where a row
// needs them, also each tile's maximum under its masks and its prompt's repetition penalty, its
// lowest hash, and an estimate of the mass.
#pragma once

#include <functional>

#include "sampling/cuda/first_read/estimate.h"
#include "sampling/cuda/teams/passes.h"
#include "sampling/row/narrow.h"

namespace samedraw::cuda {

inline constexpr int kStripSegments = kStripTiles / kWarpTiles;

// One warp's tokens. A lane has a segment of each of `kSegments` tiles, and the first `kSegments`
// lanes of each eight write the results of one tile each. With four, the warp has a whole strip.
// With one, which is quicker when rows are too few to fill the GPU, a block's four warps share one.
template <int kSegments>
class StripTokens {
 public:
  static constexpr int kWarpsInStrip = kStripTiles / (kSegments * kWarpTiles);

  // `index` counts the row's warps.
  SAMEDRAW_DEVICE explicit StripTokens(int index) : index_(index) {}

  // Writes each tile's largest Gumbel noise. That needs no logits, so it can run while their loads
  // are in flight.
  template <bool kComplement>
  SAMEDRAW_DEVICE void write_noise(const MurmurNoise<kComplement>& noise, const RowSummary& summary,
                                   int first_id = 0) const {
    const std::uint32_t lowest = lowest_in_tile([&](int first) {
      std::uint32_t own = ~0U;
      SAMEDRAW_UNROLL
      for (int j = 0; j < kSegment; ++j)
        own = lesser(own, noise.unfinished_hash(Noise::premixed_id(first_id + first + j)));
      return own;
    });
    write(summary.tile_noise(), Draw::most_noise(Noise::least_finish(lowest)));
  }

  SAMEDRAW_DEVICE void write_noise(const PhiloxNoise& noise, const RowSummary& summary) const {
    const std::uint32_t lowest = lowest_in_tile([&](int first) {
      std::uint32_t own = ~0U;
      SAMEDRAW_UNROLL
      for (int j = 0; j < kSegment; j += 4) {
        for (const std::uint32_t hash : noise.four_hashes(first + j)) own = lesser(own, hash);
      }
      return own;
    });
    write(summary.tile_noise(), Draw::most_noise(lowest));
  }

 protected:
  [[nodiscard]] SAMEDRAW_DEVICE int strip() const { return index_ / kWarpsInStrip; }
  // Whether this thread writes the strip's results.
  SAMEDRAW_DEVICE static bool leads_strip() { return threadIdx.x % (kWarpsInStrip * kLanes) == 0; }

  // What is combined over a strip. Each has memory of its own, which spares a second barrier.
  enum class Shared : std::uint8_t { raw_top, edited_top, mass };

  // Combines a value of each of the strip's warps.
  template <class T, class F>
  SAMEDRAW_DEVICE static T across_strip(Shared which, T value, F combine) {
    if constexpr (kWarpsInStrip > 1) {
      auto& words = shared_memory<StripMemory>()[static_cast<int>(which)];
      if (lane_index() == 0) words[warp_index()] = bits_as<std::uint32_t>(value);
      __syncthreads();
      const auto [a, b, c, d] = bits_as<std::array<T, kWarpsInStrip>>(words);
      value = combine(combine(a, b), combine(c, d));
    }
    return value;
  }

  [[nodiscard]] SAMEDRAW_DEVICE int id(int segment) const {
    return ((index_ * kSegments + segment) * kLanes + lane_index()) * kSegment;
  }

  SAMEDRAW_DEVICE static int own_segment() { return lane_index() % kTileLanes; }

  SAMEDRAW_DEVICE void write(float* by_tile, float value) const {
    if (own_segment() < kSegments)
      by_tile[(index_ * kSegments + own_segment()) * kWarpTiles + lane_index() / kTileLanes] =
          value;
  }

 private:
  // For the tile that this lane writes, the lowest of of_segment(first id) over its segments.
  template <class F>
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t lowest_in_tile(F of_segment) const {
    std::array<std::uint32_t, kSegments> own{};
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      // Shifting them down avoids a variable index, which would move them out of registers.
      SAMEDRAW_UNROLL
      for (int j = 1; j < kSegments; ++j) own[j - 1] = own[j];
      own[kSegments - 1] = of_segment(id(i));
    }
    return across_tiles(own, [](std::uint32_t a, std::uint32_t b) { return lesser(a, b); });
  }

  int index_;
};

// The edits that the first read finds a second set of maxima under. Any bitmap may be null.
struct SummarizedEdits {
  const std::uint32_t* grammar;
  const std::uint32_t* allowed;
  const std::uint32_t* repeated;
  float repetition;
};

// One warp's part of the read. The constructor starts the loads. See `SegmentReader` for
// `kRegular`.
template <DType kType, bool kRegular, int kSegments>
class Strip : public StripTokens<kSegments> {
  using Tokens = StripTokens<kSegments>;
  using Tokens::across_strip, Tokens::id, Tokens::leads_strip, Tokens::strip, Tokens::write;
  using Shared = Tokens::Shared;

 public:
  SAMEDRAW_DEVICE Strip(const void* data, int size, int index)
      : Tokens(index), reader_(data, kType, size), size_(size) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      if (!kRegular) fetched_[i].fill(minus_infinities(kType));
      reader_.template fetch<true>(id(i), fetched_[i]);
    }
    __syncwarp();
  }

  // Starts the loads of the strip's parts of those bitmaps.
  SAMEDRAW_DEVICE void fetch_bitmaps(const SummarizedEdits& edits) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) repeated_[i] = mask_[i] = id(i) < size_ ? ~0U : 0U;
    if (edits.grammar != nullptr) apply(edits.grammar, mask_);
    if (edits.allowed != nullptr) apply(edits.allowed, mask_);
    if (edits.repeated != nullptr) apply(edits.repeated, repeated_);
  }

  // Writes the raw tile maxima and the count of NaNs. Returns the maximum of this lane's tile.
  SAMEDRAW_DEVICE float write_maxima(const RowSummary& summary) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) reader_.align(id(i), fetched_[i]);
    float highest = packed_maximum();
    std::uint16_t nans = 0;
    if (__ballot_sync(kAllLanes, std::isnan(highest)) != 0) [[unlikely]] {
      highest = maximum([](int) { return kWholeSegment; });
      nans = static_cast<std::uint16_t>(count_nans());
    }
    write(summary.tile_max(), highest + 0.0F);
    StripNans& all = summary.strip_nans()[strip()];
    if (lane_index() == 0 && Tokens::kWarpsInStrip == 1) all = {{nans}};
    if (lane_index() == 0 && Tokens::kWarpsInStrip > 1) all.by_warp[warp_index()] = nans;
    return highest;
  }

  // Writes what else `plan` and `edits` ask for. It follows `write_maxima`, which gave `highest`,
  // and `fetch_bitmaps` if there are any.
  SAMEDRAW_DEVICE void write_rest(float highest, const SummarizedEdits& edits, const Plan& plan,
                                  const RowSummary& summary) {
    const bool masked = edits.grammar != nullptr || edits.allowed != nullptr;
    const bool repeats = edits.repeated != nullptr;
    if (plan.raw_total) {
      const float top = strip_maximum(Shared::raw_top, highest);
      if (leads_strip()) summary.strip_max()[strip()] = top;
    }
    const auto counted = [&](int i) { return segment_bits(mask_[i], id(i)); };
    const auto lowered = [&](int i) { return repeats ? segment_bits(repeated_[i], id(i)) : 0; };
    if (masked || repeats) {
      highest = maximum([&](int i) { return counted(i) & ~lowered(i); });
      if (repeats) {
        // The penalty keeps the order of the logits that it applies to.
        const float before = maximum([&](int i) { return counted(i) & lowered(i); });
        highest = clean(fmaxf(highest, with_repetition_penalty(before, edits.repetition)));
      }
      write(summary.masked_tile_max(), highest);
    }
    if (!plan.estimated_total) return;
    if (masked) hide_all_but(counted);
    const MassEstimate::Terms terms = MassEstimate(plan.edited_temperature)
                                          .terms_under(strip_maximum(Shared::edited_top, highest));
    if (repeats) {
      write_mass(terms, summary, [&](int i) {
        Segment x = reader_.decode(fetched_[i]);
        penalise_segment(x, lowered(i), edits.repetition);
        SAMEDRAW_UNROLL
        for (float& value : x) value = fmaxf(value, terms.floor);
        return x;
      });
    } else {
      write_mass(terms, summary, [&](int i) { return raised_to_floor(i, terms.floor); });
    }
  }

  // Adds the strip's mass at temperature 1 to the row's first total, unless its top is infinite.
  SAMEDRAW_DEVICE void add_to_total(bool entropy, const RowSummary& summary) {
    constexpr int kAtOnce = 3;  // which covers a usual vocabulary
    const int last = strips_for(size_) - 1;
    float top = -kInfinity;
    SAMEDRAW_NO_UNROLL
    for (int first = 0; first <= last; first += kAtOnce * kLanes) {
      SAMEDRAW_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        top = fmaxf(top, summary.strip_max()[lesser(first + i * kLanes + lane_index(), last)]);
    }
    const Scale scale = Scale::of(from_ordinal(Max::warp(ordinal(top))), 1);
    if (!has_total(scale.top)) return;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) reader_.align(id(i), fetched_[i]);
    entropy ? add_terms_to(DepthTerm{scale}, summary) : add_terms_to(MassTerm{scale}, summary);
  }

 private:
  static constexpr int kWords = kType == DType::float32 ? kSegment : kSegment / 2;

  // For each of a lane's segments, its word of a bitmap.
  using Words = std::array<std::uint32_t, kSegments>;

  SAMEDRAW_DEVICE void apply(const std::uint32_t* bitmap, Words& mask) const {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i)
      mask[i] &= __ldg(bitmap + static_cast<unsigned>(lesser(id(i), size_ - 1)) / 32);
  }

  // The maximum of this lane's tile, or NaN if that has one. It compares two 16-bit values at a
  // time.
  [[nodiscard]] SAMEDRAW_DEVICE float packed_maximum() const {
    const auto larger = [](std::uint32_t a, std::uint32_t b) { return max_or_nan(kType, a, b); };
    std::array<std::uint32_t, kSegments> highest;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      highest[i] = fetched_[i][0];
      SAMEDRAW_UNROLL
      for (int j = 1; j < kWords; ++j) highest[i] = larger(highest[i], fetched_[i][j]);
    }
    std::uint32_t own = across_tiles(highest, larger);
    if (kType != DType::float32) own = larger(own, own << 16);
    return unpack(kType, own, 1);
  }

  // The maximum of the tokens of this lane's tile that have their bit in counted(segment).
  template <class F>
  [[nodiscard]] SAMEDRAW_DEVICE float maximum(F counted) const {
    std::array<float, kSegments> highest;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i)
      highest[i] = segment_maximum(reader_.decode(fetched_[i]), counted(i));
    return clean(across_tiles(highest, [](float a, float b) { return fmaxf(a, b); }));
  }

  // Sets the tokens that lack their bit in counted(segment) to -inf.
  template <class F>
  SAMEDRAW_DEVICE void hide_all_but(F counted) {
    constexpr int kInWord = kSegment / kWords;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      SAMEDRAW_UNROLL
      for (int j = 0; j < kSegment; ++j) {
        const std::uint32_t part = kInWord == 1 ? ~0U : 0xffffU << j % 2 * 16;
        std::uint32_t& word = fetched_[i][j / kInWord];
        if ((counted(i) >> j & 1) == 0) word = (word & ~part) | (minus_infinities(kType) & part);
      }
    }
  }

  // `highest` is the maximum of this lane's tile.
  SAMEDRAW_DEVICE static float strip_maximum(Shared which, float highest) {
    const auto larger = [](std::uint32_t a, std::uint32_t b) { return greater(a, b); };
    return from_ordinal(across_strip(which, Max::warp(ordinal(highest)), larger));
  }

  template <class Term>
  SAMEDRAW_DEVICE void add_terms_to(const Term& term, const RowSummary& summary) const {
    Sums<Term> sums{};
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      const float tile_max = kQuickWideConversion ? 0 : summary.tile_max()[id(i) / kTileSize];
      const Segment x = reader_.decode(fetched_[i]);
      Sums<Term> more = sums;
      add_terms(term, tile_max, more, [&](int j) {
        return term.of_gap(raised_to(term.scale.least_gap(), term.scale.gap(x[j])));
      });
      if (id(i) < size_) sums = more;
    }
    SAMEDRAW_UNROLL
    for (int n = 0; n < Term::size; ++n) {
      const Mass sum = Add::warp(sums[n]);
      if (lane_index() == 0) add_atomically(summary.partial_results().totals[0][n], sum);
    }
  }

  // It raises two 16-bit values at a time.
  [[nodiscard]] SAMEDRAW_DEVICE Segment raised_to_floor(int segment, float lowest) const {
    const std::uint32_t floor = kType == DType::float32 ? bits_as<std::uint32_t>(lowest)
                                                        : pack_halves(kType, lowest, lowest);
    Fetched raised{};
    SAMEDRAW_UNROLL
    for (int j = 0; j < kWords; ++j) raised[j] = max_or_nan(kType, fetched_[segment][j], floor);
    return reader_.decode(raised);
  }

  // values(segment) are at least `terms.floor`. The sum means nothing if there is a NaN.
  template <class F>
  SAMEDRAW_DEVICE void write_mass(const MassEstimate::Terms& terms, const RowSummary& summary,
                                  F values) const {
    float sum = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      const Segment x = values(i);
      float part = 0;
      SAMEDRAW_UNROLL
      for (int j = 0; j < kSegment; ++j) part = terms.add(part, x[j]);
      if (id(i) < size_) sum += part;
    }
    SAMEDRAW_UNROLL
    for (int flip = 1; flip < kLanes; flip *= 2) sum += __shfl_xor_sync(kAllLanes, sum, flip);
    sum = across_strip(Shared::mass, sum, std::plus());
    if (leads_strip()) summary.strip_masses()[strip()] = {sum, terms.exponent};
  }

  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t count_nans() const {
    std::uint32_t nans = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      const Segment x = reader_.decode(fetched_[i]);
      SAMEDRAW_UNROLL
      for (int j = 0; j < kSegment; ++j) nans += std::isnan(x[j]) && id(i) < size_ ? 1 : 0;
    }
    return __reduce_add_sync(kAllLanes, nans);
  }

  SegmentReader<kRegular> reader_;
  int size_;
  std::array<Fetched, kSegments> fetched_;
  Words mask_{};
  Words repeated_{};
};

}  // namespace samedraw::cuda
