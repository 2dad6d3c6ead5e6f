// Top-p by rejection, for a row of which only the drawn token is wanted.
//
// The winner of a Gumbel-max draw is also the winner of every subset that holds it. So this draws
// from more tokens than top-p keeps, and then asks only whether top-p keeps the winner. If not, it
// draws again from the tokens ahead of that one. The cut is never found, and rough bounds on the
// row's total mass usually give the answer. A row takes at most 1 - ln(top_p) draws on average.
#pragma once

#include "sampling/row/distribution.h"

namespace samedraw {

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
    const Scale& scale = kept.scale();
    const double dropped = (1 - share) * static_cast<double>(total_.least) / kTopMass;
    kept.keep_from(scale.top + scale.temperature * logarithm(0.9 * dropped / kept.row().size));
  }

  // Whether top-p keeps the token. If not, this drops it and all that follow it.
  SAMEDRAW_TEAM bool accept(int token) {
    const Key key = kept_.row().key(token);
    const Mass ahead = mass_of(kept_, whole_.within(key + 1, whole_.hi));
    if (is_in_doubt(ahead)) sum_from(round_up(value_of(key) - kDepth * kept_.scale().temperature));
    if (is_in_doubt(ahead)) sum_from(-kInfinity);
    if (ahead < mass_for(share_, total_.least)) return true;
    kept_.keep_through(key + 1);
    return false;
  }

 private:
  // How far below a token the first sum reaches, in nats.
  static constexpr double kDepth = 4;

  [[nodiscard]] SAMEDRAW_TEAM bool is_in_doubt(Mass ahead) const {
    return ahead >= mass_for(share_, total_.least) && ahead < mass_for(share_, total_.most);
  }

  // Tightens the bounds with the mass of the tokens from `edge` up.
  SAMEDRAW_TEAM void sum_from(float edge) {
    const Mass head = mass_of(kept_, whole_.at_least(edge));
    const Mass tail = kept_.scale().most_mass_below(edge) * kept_.row().size;
    total_ = {greater(total_.least, head), lesser(total_.most, head + tail)};
  }

  SAMEDRAW_TEAM static Mass mass_of(const Distribution<Team>& kept, const Band& band) {
    return kept.sum(band, MassTerm{kept.scale()})[0];
  }

  Distribution<Team>& kept_;
  Band whole_;
  double share_;
  MassBounds total_;
};

}  // namespace samedraw
