// The distribution over the tokens that a row still keeps: a band of its order, at a temperature.
#pragma once

#include <span>

#include "sampling/row/draw.h"
#include "sampling/row/select.h"

namespace samedraw {

SAMEDRAW_INLINE double entropy_of(double mean_depth, double log_normaliser) {
  return mean_depth * kLn2 + log_normaliser;
}

// ln of the sum of exp(relative logit), which is minus the top token's logprob.
SAMEDRAW_INLINE double log_normaliser_of(Mass total) {
  return logarithm(static_cast<double>(total) / kTopMass);
}

SAMEDRAW_INLINE double mean_depth_of(const Sums<DepthTerm>& sums) {
  return static_cast<double>(sums[1]) / static_cast<double>(sums[0]);
}

// Bounds a band's mass by summing only its tokens from `edge` up. The top is finite.
template <class Team>
SAMEDRAW_TEAM MassBounds bound_mass(Team& team, const Row& row, const Band& band,
                                    const Scale& scale, float edge) {
  const Mass head =
      team.sum_terms(row, band.at_least(greater(edge, scale.floor)), MassTerm{scale})[0];
  return {head, head + scale.most_mass_below(edge) * row.size};
}

// The largest of `best` and the scores of those of `size` keys that are in a band.
template <class Team, class N>
SAMEDRAW_TEAM Key draw_in_list(Team& team, const Key* keys, int size, const Band& band,
                               const DrawWith<N>& draw, Key best) {
  return team.best_of(size, best, [&](Key own, int i) {
    if (!band.contains(keys[i])) return own;
    const int id = id_of(keys[i]);
    return draw.better_of(own, value_of(keys[i]), id, draw.noise.hash(id));
  });
}

// A selection (top-k, top-p, typical-p) may leave the kept keys in the team's list. Later sums and
// the draw then read that list and not the row. A team has only one list, so a selection on one
// `Distribution` invalidates any other that was using it.
template <class Team>
class Distribution {
 public:
  SAMEDRAW_TEAM Distribution(Team& team, const Row& row, float temperature = 1)
      : team_(&team), row_(&row) {
    scale_ = Scale::of(team.highest(row.tile_max, row.tiles()), temperature);
    band_ = empty() ? Band::nothing() : Band::everything().within(0, first_key(scale_.top));
  }

  // The tokens of `band`, under a top that may be in another shard. They are those of `row`, or
  // else the first `listed` of the team's list, and then only `first` and `logit` read the row.
  SAMEDRAW_TEAM Distribution(Team& team, const Row& row, const Scale& scale, const Band& band,
                             int listed = -1)
      : team_(&team), row_(&row), band_(band), scale_(scale) {
    set_listed(listed);
  }

  [[nodiscard]] SAMEDRAW_TEAM Team& team() const { return *team_; }
  [[nodiscard]] SAMEDRAW_TEAM const Row& row() const { return *row_; }
  [[nodiscard]] SAMEDRAW_TEAM const Band& band() const { return band_; }
  [[nodiscard]] SAMEDRAW_TEAM const Scale& scale() const { return scale_; }
  [[nodiscard]] SAMEDRAW_TEAM bool empty() const { return scale_.top == -kInfinity; }

  [[nodiscard]] SAMEDRAW_TEAM bool is_listed() const { return listed_ >= 0; }

  // A token's logit, or -inf if it is not kept.
  [[nodiscard]] SAMEDRAW_TEAM float logit(int id) const {
    const float x = Row(*row_).at(id);  // a copy, so that a GPU has its loads in flight together
    return band_.contains(make_key(x, id)) ? x : -kInfinity;
  }

  template <class Term>
  [[nodiscard]] SAMEDRAW_TEAM Sums<Term> sum(const Band& band, const Term& term) const {
    Sums<Term> sums{};
    if (band.empty()) return sums;
    if (listed_ < 0) return team_->sum_terms(*row_, band, term);
    for (int n = 0; n < Term::size; ++n) {
      sums[n] = team_->sum(listed_, [&, keys = list()](int i) {
        return band.contains(keys[i]) ? truncate_term(term(value_of(keys[i]))[n]) : 0;
      });
    }
    return sums;
  }

  [[nodiscard]] SAMEDRAW_TEAM int count(float at_least = -kInfinity) const {
    return static_cast<int>(sum(band_.at_least(at_least), CountTerm{})[0]);
  }

  [[nodiscard]] SAMEDRAW_TEAM Extent extent(const Band& band) const {
    if (listed_ < 0) return team_->extent(*row_, band);
    const Key* keys = list();
    const Key lowest =
        ~team_->max(listed_, Key{0}, [&](int i) { return band.contains(keys[i]) ? ~keys[i] : 0; });
    const Key highest =
        team_->max(listed_, Key{0}, [&](int i) { return band.contains(keys[i]) ? keys[i] : 0; });
    return {value_of(lowest), value_of(highest)};
  }

  SAMEDRAW_TEAM Mass total() {
    if (total_ == 0) {
      total_ = infinite() ? count(kInfinity) * scale_.mass(kInfinity)
                          : sum(band_.at_least(scale_.floor), MassTerm{scale_})[0];
    }
    return total_;
  }

  SAMEDRAW_TEAM double log_normaliser() { return log_normaliser_of(total()); }

  // The expected number of bits by which a token's probability is below the top one's.
  SAMEDRAW_TEAM double mean_depth() {
    if (infinite()) return 0;
    const auto sums = sum_depths(*this);
    total_ = sums[0];
    return mean_depth_of(sums);
  }

  SAMEDRAW_TEAM double entropy() {
    const double depth = mean_depth();  // first, since it also finds the total
    return entropy_of(depth, log_normaliser());
  }

  SAMEDRAW_TEAM void set_temperature(float temperature) {
    if (temperature != scale_.temperature) rescale(scale_.top, temperature);
  }

  // If some logits are +inf, they share all the mass and the finite ones are dropped.
  SAMEDRAW_TEAM void drop_finite_if_any_infinite() {
    if (infinite()) band_ = band_.at_least(kInfinity);
  }

  // The same for a part of a row, when the +inf may be in another part.
  SAMEDRAW_TEAM void drop_finite() {
    band_ = band_.at_least(kInfinity);
    if (!infinite()) scale_.top = -kInfinity;
  }

  // Keeps logits of at least `threshold`, and the top one's ties in any case.
  SAMEDRAW_TEAM void keep_from(double threshold) {
    narrow(band_.at_least(round_up(lesser<double>(threshold, scale_.top))));
  }

  SAMEDRAW_TEAM void keep_first(int count) {
    if (Team::kSelects && listed_ >= 0 && listed_ <= count) return;
    // A team may have a quicker way to list the first tokens, which gives -1 where it does not
    // apply.
    if constexpr (requires { &Team::list_first; }) {
      if (listed_ < 0) set_listed(team_->list_first(*row_, band_, count));
    }
    if constexpr (Team::kSelects) {
      take({band_, scale_, false}, count, 0);
    } else {
      cut_at(team_->cut_by_count(*row_, band_, scale_.top, listed_, count));
    }
  }

  SAMEDRAW_TEAM void keep_first_and_ties(int count) {
    const Band before = band_;
    const bool was_listed = listed_ >= 0;
    keep_first(count);
    if (!was_listed) set_listed(-1);  // the selection may have listed only some of the ties
    narrow(before.at_least(value_of(band_.lo)));
  }

  // Drops the tokens after this one.
  SAMEDRAW_TEAM void keep_through(Key last) { narrow(band_.within(last, band_.hi)); }

  SAMEDRAW_TEAM void keep_mass(double share) {
    if constexpr (Team::kSelects) {
      Distribution whole = *this;
      const CutBracket* bracket = team_->bracket_of_top_p();
      const MassBounds bounds =
          bracket == nullptr ? drop_light_tail(share) : MassBounds{total(), total()};
      // Cuts for the largest total that the bounds allow, which keeps the most.
      take({band_, scale_, true}, mass_for(share, bounds.most), total_, bracket);
      if (bounds.exact()) return;
      // If the smallest total also keeps the last token, so does the true one. Otherwise this sums
      // the whole row and cuts again.
      const Mass before_last = total() - scale_.mass(value_of(band_.lo));
      if (before_last >= mass_for(share, bounds.least))
        take({band_, scale_, true}, mass_for(share, whole.total()), total_);
    } else {
      cut_at(team_->cut_by_mass(*row_, band_, scale_, listed_, share));
    }
  }

  // Drops tokens that a top-p of `share` is sure to drop, if the team can list the rest cheaply.
  SAMEDRAW_TEAM void keep_head(double share, MassBounds total) {
    if constexpr (!Team::kSelects) cut_at(team_->list_head(*row_, scale_, share, total));
  }

  // Typical-p: keeps `share` of the mass, taking first the tokens whose surprise is nearest the
  // entropy.
  SAMEDRAW_TEAM void keep_typical(double share) {
    if (infinite()) return;
    const auto centre = static_cast<float>(-mean_depth() / scale_.slope);
    const Mass need = mass_for(share, total());
    take({band_, scale_, true, true, centre}, need, total_);
    if (value_of(band_.hi) < scale_.top) rescale(extent(band_).highest, scale_.temperature);
  }

  // XTC: of the tokens with logits of at least `threshold`, drops all but the last in the order.
  SAMEDRAW_TEAM void drop_top_choices(double threshold) {
    if (threshold > scale_.top) return;
    const float x = extent(band_.at_least(round_up(threshold))).lowest;
    const Band ties = band_.within(last_key(x), first_key(x));
    const Mass count = sum(ties, CountTerm{})[0];
    band_.hi = find({ties, scale_, false}, count, count).cut.level;
    rescale(x, scale_.temperature);
  }

  // The token with the highest logit, and of those the lowest id.
  [[nodiscard]] SAMEDRAW_TEAM int first() const {
    SAMEDRAW_CHECK(band_.hi == first_key(scale_.top) && !empty(), "the first token is still kept");
    const Row row = *row_;
    const int begin = team_->find(row.tile_max, row.tiles(), scale_.top) * kTileSize;
    return begin - team_->max(lesser(kTileSize, row.size - begin), -kTileSize, [&](int i) {
      return row.at(begin + i) == scale_.top ? -i : -kTileSize;
    });
  }

  template <class N>
  [[nodiscard]] SAMEDRAW_TEAM int draw(const N& noise) const {
    SAMEDRAW_CHECK(!band_.empty(), "the filters keep at least one token");
    if (listed_ == 1) return id_of(list()[0]);
    const DrawWith<N> draw{scale_, noise};
    if (listed_ >= 0) {
      if constexpr (Team::kSelects) {
        return id_of(draw_in_list(*team_, list(), listed_, band_, draw, Draw::initial_best()));
      } else {
        return id_of(team_->draw_listed(listed_, band_, draw));
      }
    }
    return id_of(team_->draw(*row_, band_, draw, Draw::initial_best()));
  }

  // The first `count` keys in order, or all if there are fewer. The span is valid until the team's
  // next selection. If the caller knows that there are `no_more`, none has to be selected.
  [[nodiscard]] SAMEDRAW_TEAM std::span<const Key> sorted(int count, bool no_more = false) const {
    Distribution head = *this;
    if (!Team::kSelects || !no_more) head.keep_first(count);
    if constexpr (Team::kSelects) {
      const Band band = head.band_;
      SAMEDRAW_CHECK(count <= Team::kListSize || team_->scratch().long_list != nullptr,
                     "a long list has its scratch memory");
      Key* keys = count <= Team::kListSize ? team_->scratch().spare : team_->scratch().long_list;
      const int size = head.listed_ < 0
                           ? team_->collect(*row_, band, keys, count)
                           : team_->compact(head.listed_, keys, [&, from = list()](int i) {
                               return band.contains(from[i]) ? from[i] : 0;
                             });
      team_->sort(keys, size);
      return {keys, static_cast<std::size_t>(size)};
    } else {
      // The fast path's list is sorted already, but may end in keys that a threshold has since
      // dropped.
      const std::uint64_t size =
          team_->sum(head.listed_, [&, keys = list()](int i) { return keys[i] >= band_.lo; });
      return {list(), size};
    }
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM bool infinite() const {
    return Team::kInfiniteLogits && scale_.infinite();
  }
  [[nodiscard]] SAMEDRAW_TEAM const Key* list() const {
    SAMEDRAW_CHECK(checksum_of_list() == list_checksum_, "a selection ends the use of older ones");
    return team_->scratch().list;
  }

  SAMEDRAW_TEAM void set_listed(int count) {
    SAMEDRAW_CHECK(count <= Team::kListSize, "a list fits its memory");
    listed_ = count;
    SAMEDRAW_IF_CHECKED(list_checksum_ = checksum_of_list();)
  }

  [[nodiscard]] SAMEDRAW_TEAM std::uint64_t checksum_of_list() const {
    if (listed_ <= 0) return 0;
    return team_->sum(listed_, [keys = team_->scratch().list](int i) { return keys[i]; });
  }

  SAMEDRAW_TEAM_OUTLINE static Sums<DepthTerm> sum_depths(Distribution self) {
    return self.sum(self.band_.at_least(self.scale_.floor), DepthTerm{self.scale_});
  }

  SAMEDRAW_TEAM void narrow(const Band& band) {
    if (band.lo != band_.lo || band.hi != band_.hi) total_ = 0;
    band_ = band;
  }

  SAMEDRAW_TEAM void rescale(float top, float temperature) {
    SAMEDRAW_CHECK(temperature > 0, "a temperature is above 0");
    scale_ = Scale::of(top, temperature);
    band_ = band_.within(0, first_key(top));
    total_ = 0;
  }

  // Drops the row's tail if a top-p of `share` surely keeps none of it, and returns bounds on the
  // total before that. Otherwise it returns the exact total.
  SAMEDRAW_TEAM MassBounds drop_light_tail(double share) {
    constexpr double kTailShare = 1.0 / 256;
    const bool total_is_cheap = total_ != 0 || listed_ >= 0 || infinite();
    if (!total_is_cheap && !team_->bound_total(*row_, scale_).exact()) {
      const float edge =
          round_up(scale_.top + scale_.temperature * logarithm(kTailShare / row_->size));
      const std::uint64_t open = team_->sum(
          row_->tiles(), [=, maxima = row_->tile_max](int tile) { return maxima[tile] >= edge; });
      if (static_cast<int>(open) <= row_->tiles() * 2 / 3) {
        const MassBounds bounds = bound_mass(*team_, *row_, band_, scale_, edge);
        if (mass_for(share, bounds.most) <= bounds.least) {
          narrow(band_.at_least(edge));
          total_ = bounds.least;
          return bounds;
        }
      }
    }
    return {total(), total()};
  }

  // Where a selection cuts the band, and the mass that it takes, or 0 if that is not known.
  struct Found {
    ListedCut cut;
    Mass mass;
  };

  [[nodiscard]] SAMEDRAW_TEAM Found find(const Ranking& ranking, Mass need, Mass total,
                                         const CutBracket* bracket = nullptr) const {
    SAMEDRAW_CHECK(need >= 1 && !ranking.band.empty(),
                   "a selection takes something from something");
    if (listed_ >= 0) {
      const Cut cut = team_->select(list(), listed_, ranking, need);
      return {{cut.total >= need ? cut.level : ranking.lowest(), listed_}, 0};
    }
    return find_in_row(*team_, *row_, ranking, need, total, bracket);
  }

  SAMEDRAW_TEAM_OUTLINE static Found find_in_row(Team& team, const Row& row, const Ranking& ranking,
                                                 Mass need, Mass total, const CutBracket* bracket) {
    Selection selection(team, row, ranking, need, total);
    if (bracket != nullptr) selection.start_in(*bracket);
    const Level level = selection.find();
    return {{level, selection.listed()}, selection.mass_taken()};
  }

  SAMEDRAW_TEAM void take(const Ranking& ranking, Mass need, Mass total,
                          const CutBracket* bracket = nullptr) {
    const Found found = find(ranking, need, total, bracket);
    set_listed(found.cut.listed);
    narrow(ranking.from(found.cut.level));
    if (found.mass != 0) total_ = found.mass;
  }

  SAMEDRAW_TEAM void cut_at(const ListedCut& found) {
    set_listed(found.listed);
    narrow(band_.within(found.level, band_.hi));
  }

  Team* team_;
  const Row* row_;
  Band band_{};
  Scale scale_{};
  Mass total_ = 0;   // 0 until it is needed
  int listed_ = -1;  // how many keys the team's list holds, if they cover the band
  SAMEDRAW_IF_CHECKED(std::uint64_t list_checksum_ = 0;)
};

}  // namespace samedraw
