// Brackets top-p's cut while a row's total mass is summed. Masses are added up by range of logit.
// They are integers, so the histograms of the blocks that share a row add up exactly.
#pragma once

#include "sampling/cuda/teams/passes.h"

namespace samedraw::cuda {

// Bin 0 holds the top logit. Bins are a power of two wide, so their edges are exact.
class MassBins {
 public:
  // For a top-p of `share` over `size` tokens. The bins stop where tokens are too light to be kept.
  SAMEDRAW_DEVICE MassBins(const Scale& scale, double share, int size)
      : scale_(scale), share_(share) {
    const float lightest = static_cast<float>(1 - share) / static_cast<float>(size);
    const float reach = fminf(scale.top - scale.logit_near(lightest), kLongestReach);
    constexpr std::uint32_t kExponent = 0x7f800000U;
    per_logit_ = bits_as<float>(bits_as<std::uint32_t>((kMassBins - 2) / reach) & kExponent);
    width_ = 1 / per_logit_;
    top_step_ = floorf(scale.top * per_logit_);
    lowest_ = floorf((scale.top - reach) * per_logit_) * width_;
  }

  // False if the logits are too large for such narrow bins.
  [[nodiscard]] SAMEDRAW_DEVICE bool usable() const { return fabsf(top_step_) < 0x1p21F; }

  [[nodiscard]] SAMEDRAW_DEVICE const Scale& scale() const { return scale_; }

  // A block's histogram is in its spare list.
  SAMEDRAW_DEVICE static Mass* own() { return team_memory().spare.data(); }

  // Fills the block's histogram from a range of tiles, and returns the mass of all their tokens.
  [[nodiscard]] SAMEDRAW_DEVICE Mass fill(const Row& row, TileRange range) const {
    Block::for_each(kMassBins, [](int bin) { own()[bin] = 0; });
    Mass total = 0;
    scan_wide_band(row, range, Band::everything().at_least(scale_.floor),
                   [&](const BandSegment& segment) { total += add(segment); });
    return reduce<Add>(total);
  }

  // Sets `TeamMemory::bracket` from the whole row's histogram, if the cut is in one of its bins.
  SAMEDRAW_DEVICE void bracket_cut(Mass total, const Mass* histogram) const {
    constexpr int kEach = kMassBins / kThreads;
    std::array<Mass, kEach> masses;
    Mass sum = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kEach; ++i) sum += masses[i] = histogram[kEach * thread_index() + i];
    __syncthreads();
    Mass above = prefix_sum(sum).before;
    const Mass need = mass_for(share_, total);
    CutBracket& bracket = team_memory().bracket;
    float tokens = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kEach; above += masses[i++]) {
      if (above >= need || masses[i] == 0) continue;
      const float edge = (top_step_ - static_cast<float>(kEach * thread_index() + i)) * width_;
      // The weight of the opposite gap is 2^80 over that of the gap.
      tokens += static_cast<float>(masses[i]) * 0x1p-80F * scale_.weight(-scale_.gap(edge));
      if (above + masses[i] < need) continue;
      bracket.band = {last_key(edge), last_key(edge + width_) - 1};
      bracket.above = above;
      bracket.inside = masses[i];
    }
    __syncthreads();
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): the estimate is never negative.
    const std::uint32_t most_tokens = reduce<Add>(static_cast<std::uint32_t>(tokens + 0.5F));
    Block::once([&] { bracket.most_tokens = static_cast<int>(most_tokens); });
  }

 private:
  // In logits. It keeps the bins narrow at any temperature.
  static constexpr float kLongestReach = 31;

  // Only 32-bit atomics are native in shared memory, so a mass is added as two words and a carry.
  [[nodiscard]] SAMEDRAW_DEVICE Mass add(const BandSegment& segment) const {
    constexpr int kAtOnce = 8;
    constexpr float kRounder = 0x1.8p23F;
    const float lowest = greater(segment.lowest, lowest_);
    auto* words = reinterpret_cast<std::uint32_t*>(own());
    Mass total = 0;
    SAMEDRAW_UNROLL
    for (int first = 0; first < kSegment; first += kAtOnce) {
      std::array<Mass, kAtOnce> masses;
      std::array<std::uint32_t, kAtOnce> bins;
      std::array<std::uint32_t, kAtOnce> before;
      SAMEDRAW_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float x = segment.x[first + i];
        masses[i] = truncate_term(segment.inside(first + i) ? scale_.weight(scale_.gap(x)) : 0);
        total += masses[i];
        bins[i] = bits_as<std::uint32_t>(top_step_ + kRounder) -
                  bits_as<std::uint32_t>(fma_rounded_down(x, per_logit_, kRounder));
        before[i] =
            add_shared_if(x >= lowest, words, 2 * bins[i], static_cast<std::uint32_t>(masses[i]));
      }
      SAMEDRAW_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const auto high = static_cast<std::uint32_t>((masses[i] + before[i]) >> 32);
        add_shared_if((segment.x[first + i] >= lowest) & (high != 0), words, 2 * bins[i] + 1, high);
      }
    }
    return total;
  }

  Scale scale_;
  double share_;
  float per_logit_;
  float width_;
  float top_step_;  // the top logit, in whole widths
  float lowest_;    // the lowest bin's lower edge
};

}  // namespace samedraw::cuda
