// Top-p by rejection, for a row of which only the drawn token is wanted.
//
// The winner of a Gumbel-max draw is also the winner of every subset that holds it. So this draws
// from more tokens than top-p keeps, and then asks only whether top-p keeps the winner. If not, it
// draws again from the tokens ahead of that one. The cut is never found, and rough bounds on the
// row's total mass usually give the answer. A row takes at most 1 - ln(top_p) draws on average.
#pragma once

#include "sampling/row/distribution.h"

namespace samedraw {

// Whether a team can sum a band's `RoughMass` much faster than its mass.
template <class Team>
inline constexpr bool kHasRoughMass = requires { &Team::rough_mass; };

template <class Team>
class Nucleus {
 public:
  // No filter has narrowed `kept`, and its top is finite. This drops its lightest tokens, which
  // weigh less together than what top-p drops.
  SAMEDRAW_TEAM Nucleus(Distribution<Team>& kept, double share)
      : kept_(kept),
        whole_(kept.band().at_least(kept.scale().floor)),
        share_(share),
        total_(kept.team().bound_total(kept.row(), kept.scale())) {
    if (const CutBracket* bracket = kept.team().bracket_of_top_p()) {
      kept.keep_through(bracket->band.lo);
      highest_in_doubt_ = bracket->band.hi;
      return;
    }
    const double dropped = (1 - share) * static_cast<double>(total_.least) / kTopMass;
    kept.keep_from(kept.scale().logit_near(0.9F * static_cast<float>(dropped) /
                                           static_cast<float>(kept.row().size)));
    kept.keep_head(share, total_);
  }

  // Whether top-p keeps the token. If not, this drops it and all that follow it.
  SAMEDRAW_TEAM bool accept(int token) {
    const Key key = kept_.row().key(token);
    if (key > highest_in_doubt_ || outweighs_all_dropped(key)) return true;
    Verdict verdict = Verdict::doubt;
    if constexpr (kHasRoughMass<Team>) verdict = judge_roughly(key);
    if (verdict == Verdict::doubt ? keeps(key) : verdict == Verdict::keep) return true;
    kept_.keep_through(key + 1);
    return false;
  }

 private:
  enum class Verdict : std::uint8_t { keep, drop, doubt };

  // How far below a token the first sum reaches, in nats.
  static constexpr double kDepth = 4;

  [[nodiscard]] SAMEDRAW_TEAM float first_edge(Key key) const {
    return round_up(value_of(key) - kDepth * kept_.scale().temperature);
  }

  // The margin covers the rounding in `mass_for`.
  [[nodiscard]] SAMEDRAW_TEAM bool outweighs_all_dropped(Key key) const {
    return static_cast<double>(kept_.scale().mass(value_of(key))) >
           (1 + 1e-9 - share_) * static_cast<double>(total_.most);
  }

  SAMEDRAW_TEAM bool keeps(Key key) {
    const Mass ahead = kept_.sum(whole_.within(key + 1, whole_.hi), MassTerm{kept_.scale()})[0];
    if (is_in_doubt(ahead)) sum_from(first_edge(key));
    if (is_in_doubt(ahead)) sum_from(-kInfinity);
    return ahead < mass_for(share_, total_.least);
  }

  // Top-p keeps a token if ahead * (1 - share) < behind * share, where `behind` includes the token.
  // In that form a rough sum's error counts in proportion to each side, even for a share near 1.
  SAMEDRAW_TEAM Verdict judge_roughly(Key key) {
    const double ahead = rough_mass(whole_.within(key + 1, whole_.hi));
    if (ahead == 0) return Verdict::keep;
    for (const float edge : {rough_edge_, first_edge(key), -kInfinity}) {
      if (edge < rough_edge_) {
        rough_edge_ = edge;
        rough_head_ = rough_mass(whole_.at_least(edge));
      }
      if (rough_edge_ > value_of(key)) continue;
      const double tail = static_cast<double>(kept_.scale().most_mass_below(rough_edge_)) /
                          kTopMass * kept_.row().size;
      // The slack also covers the truncation of masses, and the rounding in `mass_for`.
      const double slack = 4 * RoughMass::kRounding * rough_head_;
      const double least_behind = (rough_head_ - ahead) / RoughMass::kExcess - slack;
      const double most_behind = rough_head_ - ahead + tail + slack;
      const double weighed = ahead * (1 - share_);
      if (weighed * (1 + RoughMass::kRounding) < least_behind * share_) return Verdict::keep;
      if (weighed * (1 - 2 * RoughMass::kRounding) / RoughMass::kExcess > most_behind * share_)
        return Verdict::drop;
    }
    return Verdict::doubt;
  }

  [[nodiscard]] SAMEDRAW_TEAM double rough_mass(const Band& band) const {
    return band.empty() ? 0 : kept_.team().rough_mass(kept_.row(), band, kept_.scale()).sum;
  }

  [[nodiscard]] SAMEDRAW_TEAM bool is_in_doubt(Mass ahead) const {
    return ahead >= mass_for(share_, total_.least) && ahead < mass_for(share_, total_.most);
  }

  // Tightens the bounds with the mass of the tokens from `edge` up.
  SAMEDRAW_TEAM void sum_from(float edge) {
    const MassBounds found = bound_mass(kept_.team(), kept_.row(), whole_, kept_.scale(), edge);
    total_ = {greater(total_.least, found.least), lesser(total_.most, found.most)};
  }

  Distribution<Team>& kept_;
  Band whole_;
  double share_;
  MassBounds total_;
  Key highest_in_doubt_ = ~Key{0};
  // The rough mass of the tokens from `rough_edge_` up.
  float rough_edge_ = kInfinity;
  double rough_head_ = 0;
};

}  // namespace samedraw
