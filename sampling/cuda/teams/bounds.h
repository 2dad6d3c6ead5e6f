// Bounds the mass of a team's edited row: the first read's estimate, less the old terms of the
// tokens that were edited since, plus their new ones.
#pragma once

#include "sampling/cuda/first_read/estimate.h"
#include "sampling/cuda/teams/passes.h"

namespace samedraw::cuda {

// Calls action(id, read(id)) for the tokens that have their bit in word(w). It lists them first, so
// that the threads share them evenly and have several reads in flight.
template <class Word, class Read, class F>
SAMEDRAW_DEVICE void share_tokens(int size, Word word, Read read, F action) {
  constexpr int kAtOnce = 8;
  auto& ids = team_memory().list;
  SAMEDRAW_NO_UNROLL
  for (int first = 0; first < words_for(size); first += kAtOnce * kThreads) {
    std::array<std::uint32_t, kAtOnce> words;
    int count = 0;
    SAMEDRAW_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int w = first + i * kThreads + thread_index();
      words[i] = word(lesser(w, words_for(size) - 1)) & (w < words_for(size) ? ~0U : 0U);
      count += __popc(words[i]);
    }
    const Tickets tickets;
    const int start = count > 0 ? tickets.take(count) : 0;
    const int total = tickets.close();
    SAMEDRAW_NO_UNROLL
    for (int done = 0; done < total; done += kListKeys) {
      auto place = static_cast<unsigned>(start - done);
      SAMEDRAW_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        for_each_bit(words[i], [&](int bit) {
          if (place < kListKeys) ids[place] = 32 * (first + i * kThreads + thread_index()) + bit;
          ++place;
        });
      }
      Block::for_each_read(
          lesser(total - done, kListKeys), [&](int i) { return read(static_cast<int>(ids[i])); },
          [&](int /*i*/, const auto& value) { action(value); });
    }
  }
}

// The mass that a row's edits have taken away, and the mass that they have added.
SAMEDRAW_OUTLINE inline std::array<Mass, 2> edited_terms(Row row, MassEstimate estimate,
                                                         float top) {
  const TeamMemory& memory = team_memory();
  const std::int32_t* grammar = memory.step_job.grammar.row(memory.summarized_row);
  const std::uint32_t* listed = memory.entry.plan.masked ? memory.slot.allowed : nullptr;
  const MassEstimate::Terms terms = estimate.terms_under(top);
  struct Token {
    float before;
    float edited;
  };
  const auto mass = [terms, unit = estimate.unit(terms.exponent, top)](float x) {
    return truncate_term(terms.add(0, fmaxf(x, terms.floor)) * unit);
  };
  std::array<Mass, 2> sums{};
  share_tokens(
      row.size,
      [&](int w) {
        // The estimate never held the tokens that the first read's masks rule out.
        return ((row.touched != nullptr ? row.touched[w] : 0) |
                (row.allowed != nullptr ? ~row.allowed[w] : 0)) &
               (grammar != nullptr ? static_cast<std::uint32_t>(grammar[w]) : ~0U) &
               (listed != nullptr ? listed[w] : ~0U);
      },
      [&](int id) {
        SAMEDRAW_CHECK(id < row.size, "only a mask clears the bits past a row's end");
        const bool banned = row.allowed != nullptr && (row.allowed[id >> 5] & bit_of(id)) == 0;
        return Token{row.untouched(id, row.stored(id)), banned ? -kInfinity : row.edited[id]};
      },
      [&](const Token& token) {
        sums[0] += mass(token.before);
        sums[1] += mass(token.edited);
      });
  return reduce<Add>(sums);
}

// `strips` are those of the team's row. Logits processors may have put another in its place.
SAMEDRAW_OUTLINE inline MassBounds estimated_total(const Row& row, const StripMass* strips,
                                                   Scale scale) {
  const TeamMemory& memory = team_memory();
  const MassEstimate estimate(scale.temperature);
  if (row.data != memory.work.raw.data || memory.work.summary.num_nans > 0 ||
      !estimate.covers(scale)) {
    return {};
  }
  constexpr float kMostInStrip = 0x1p52F;  // the sum of all strips then fits 64 bits
  std::array<Mass, 2> own{};
  Block::share(strips_for(row.size), [&](int i) {
    const float mass = strips[i].sum * estimate.unit(strips[i].exponent, scale.top);
    const bool trusted = fabsf(mass) < kMostInStrip;
    own = {own[0] + truncate_term(trusted ? mass : 0), own[1] + (trusted ? 0 : 1)};
  });
  __syncthreads();
  const auto [unedited, untrusted] = reduce<Add>(own);
  if (untrusted > 0) return {};
  std::array<Mass, 2> edits{};
  if (memory.entry.plan.edits) edits = edited_terms(row, estimate, scale.top);
  return MassEstimate::bounds(unedited, edits[0], edits[1], row.size);
}

}  // namespace samedraw::cuda
