// A Team is the group of threads that works on one row: one thread with vectors on the CPU, a
// block on CUDA. The pipeline is written once, as templates over it.
//
// All threads of a team run the same control flow and hold the same locals. They write memory only
// inside the collective calls below, each of which returns the same value to all. One that writes
// is ordered, by barriers, after all earlier calls and before all later ones. Callbacks may run in
// any order, at the same time, and must not call collectives. `SerialTeam` shows the loops and
// atomics, and `SamplingTeam` lists the rest.
#pragma once

#include <concepts>
#include <cstdint>

#include "sampling/jobs/slot.h"
#include "sampling/row/draw.h"
#include "sampling/row/ranking.h"
#include "sampling/row/row.h"

namespace samedraw {

// A team's working memory. Nothing in it lasts from one row to the next.
struct Scratch {
  Key* list;
  Key* spare;
  // Present under `ScratchNeeds::edits`, and all but the last two under `bans`.
  float* tile_max;          // one per tile
  std::uint32_t* stale;     // one per tile
  std::uint32_t* allowed;   // kTileWords per tile
  std::uint32_t* touched;   // kTileWords per tile
  std::uint32_t* repeated;  // kTileWords per tile, for a shard's part of `Row::repeated`
  float* edited;            // one per token
  // Present under `ScratchNeeds::long_lists`; one per token.
  Key* long_list;
  std::uint32_t* match_lengths;  // may share its memory with `long_list`
};

struct Summary {
  const float* tile_max;
  int num_nans;
  // Null, or the maxima of the tokens that the row's grammar mask and the request's list allow.
  const float* masked_tile_max = nullptr;
  // Whether those maxima include the prompt's repetition penalty.
  bool has_prompt_penalty = false;
};

// The row that a team is working on. A GPU keeps this in shared memory, to spare each thread's
// registers.
struct RowWork {
  int index;  // in the job's logits
  Summary summary;
  Row raw;
  Row edited;
  // The request's state at this row. `drafts` precede the row but are not committed, so `state`
  // counts them only in its length.
  SlotState state;
  IdSpan drafts;

  SAMEDRAW_INLINE void set_summary(const Summary& found) {
    summary = found;
    raw.tile_max = edited.tile_max = found.tile_max;
  }
};

// +inf and -inf for a band with no token.
struct Extent {
  float lowest;
  float highest;
};

struct Cut {
  // The highest `ranking.level` such that the keys at or above it weigh at least `need`, which is
  // at least 1. It has no meaning if `total` is below `need`.
  std::uint64_t level;
  // The `ranking.weight` of all the keys.
  std::uint64_t total;
};

// Where a filter cuts a band. `listed` is how many keys the team's list now holds, or -1 if it does
// not hold all that are kept.
struct ListedCut {
  Level level;
  int listed;
};

// A narrow band that holds top-p's cut in a whole row.
struct CutBracket {
  Band band;
  Mass above;
  Mass inside;
  int most_tokens;  // in the band and above it, roughly
};

// What a team that samples has besides its loops. A band that is passed to these is never empty,
// though it may hold no token.
template <class T>
concept SamplingTeam =
    requires(T team, const Row& row, const Band& band, const Scale& scale, const Draw& draw,
             const Ranking& ranking, Key* keys, int n, float* tile_max, const std::uint32_t* stale,
             std::uint32_t* bitmap) {
      // How many keys `Scratch::list` and `spare` hold.
      requires T::kListSize >= 1024;
      { team.scratch() } -> std::convertible_to<Scratch>;
      { team.work() } -> std::same_as<RowWork&>;
      // Takes a `RowWork` for its own, and fills in the summary and the rows' tile maxima.
      team.start_row(RowWork{});
      // Recomputes tile_max[t] from `row.at` where stale[t] is not 0.
      team.refresh(row, stale, tile_max);
      // Sums any term of arithmetic.h over a band.
      { team.sum_terms(row, band, MassTerm{scale}) } -> std::same_as<Sums<MassTerm>>;
      { team.extent(row, band) } -> std::same_as<Extent>;
      // Writes a band's keys, in any order, and returns how many there are; if that is more than n,
      // any number above n.
      { team.collect(row, band, keys, n) } -> std::same_as<int>;
      // Sets the bits of a band's tokens in a cleared bitmap, and returns how many there are.
      { team.write_bitmap(row, band, bitmap) } -> std::same_as<int>;
      // The largest of a given key and the `draw.score` of a band's tokens, for any `DrawWith`.
      { team.draw(row, band, draw, Key{}) } -> std::same_as<Key>;
      // Finds a cut in a list of at most kListSize keys, which is left unchanged.
      { team.select(keys, n, ranking, Mass{}) } -> std::same_as<Cut>;
      // Sorts distinct keys, largest first. They are in `spare` or `long_list`. Sorting the latter
      // may overwrite `spare`.
      team.sort(keys, n);
      // The GPU's fast path, which lacks `kSelects`, has its own cuts and its own draw from a
      // list.
      requires T::kSelects || requires {
        { team.cut_by_count(row, band, scale.top, n, n) } -> std::same_as<ListedCut>;
        { team.cut_by_mass(row, band, scale, n, 0.5) } -> std::same_as<ListedCut>;
        { team.list_head(row, scale, 0.5, MassBounds{}) } -> std::same_as<ListedCut>;
        { team.draw_listed(n, band, draw) } -> std::same_as<Key>;
      };
    };

// What a team can do. The GPU's fast path turns each of these off, to keep its code short. It
// serves only requests with `Plan::common`, and may give up on a row.
struct AllCapabilities {
  // Finds a cut in any row. Without this it has its own `cut_by_count`, `cut_by_mass` and draw.
  static constexpr bool kSelects = true;
  // Samples a row that has +inf.
  static constexpr bool kInfiniteLogits = true;
  // Has the filters that lack `kOnFastPath`, dynamic temperature and `keep_ties`.
  static constexpr bool kAllFilters = true;
  // Reports more than `kShortList` tokens of a row.
  static constexpr bool kLongLists = true;
  // Scores a token within a kept set, or from a shard.
  static constexpr bool kPartialScores = true;
  // Writes rows out in full, for logits processors and for a trace.
  static constexpr bool kDenseRows = true;
  // Has several copies of the overlay's loops, each of which is quicker for one case.
  static constexpr bool kSpecialisedEdits = true;
};

// The loops of a team of one thread. `Tag` keeps each instruction set's copy apart.
template <class Tag = void>
struct SerialTeam : AllCapabilities {
  static bool gave_up() { return false; }
  // Whether it may be given a request that has a watermark.
  static constexpr bool kWatermarks = true;
  // Whether it may be given a row before the drafts that lead to it are in the history.
  static constexpr bool kParallelRows = false;
  // Whether it updates the controls that keep state. One that does not serves `Plan::untracked`.
  static constexpr bool kTracksState = true;
  // Whether it may also write memory outside the collective calls.
  static constexpr bool kOneThread = true;

  template <class F>
  static void once(F action) {
    action();
  }

  template <class F>
  static void for_each(int n, F action) {
    for (int i = 0; i < n; ++i) action(i);
  }

  // Calls action(i, read(i)). `read` is free of branches and side effects, so that a GPU can have
  // several in flight, and no action changes what another index reads.
  template <class Read, class F>
  static void for_each_read(int n, Read read, F action) {
    for (int i = 0; i < n; ++i) action(i, read(i));
  }

  // For a cheap, branch-free `test` that seldom holds. `action` must not change what it reads.
  template <class Test, class F>
  static void for_each_where(int n, Test test, F action) {
    constexpr int kBlock = 64;
    for (int begin = 0; begin < n; begin += kBlock) {
      const int end = lesser(begin + kBlock, n);
      int any = 0;
      for (int i = begin; i < end; ++i) any |= static_cast<int>(test(i));
      if (any == 0) continue;
      for (int i = begin; i < end; ++i) {
        if (test(i)) action(i);
      }
    }
  }

  // Whether some index passes both such a `test` and then `confirm`.
  template <class Test, class F>
  static bool any_where(int n, Test test, F confirm) {
    bool found = false;
    for_each_where(n, test, [&](int i) { found = found || confirm(i); });
    return found;
  }

  template <class F>
  static std::uint64_t sum(int n, F term) {
    std::uint64_t total = 0;
    for (int i = 0; i < n; ++i) total += term(i);
    return total;
  }

  // The largest of `least` and each value(i). T is int, float or Key.
  template <class T, class F>
  static T max(int n, T least, F value) {
    for (int i = 0; i < n; ++i) least = greater<T>(least, value(i));
    return least;
  }

  // `sum` and `max` for about as many values as there are ranks. These have no barrier, and may
  // call the function several times for one index, so it must only read.
  template <class F>
  static std::uint64_t sum_of_few(int n, F term) {
    return sum(n, term);
  }
  template <class T, class F>
  static T max_of_few(int n, T least, F value) {
    return max(n, least, value);
  }

  // The largest of n values that are neither NaN nor -0, or -inf.
  static float highest(const float* values, int n) {
    // Comparing ordinals, not floats, lets the compiler use vectors.
    constexpr std::uint32_t kSign = 0x80000000U;
    const auto height = [](float x) { return static_cast<int>(ordinal(x) ^ kSign); };
    const int top = max(n, height(-kInfinity), [=](int i) { return height(values[i]); });
    return from_ordinal(static_cast<std::uint32_t>(top) ^ kSign);
  }

  // The first index of `value`, which must be among `values`.
  static int find(const float* values, int n, float value) {
    return -max(n, -INT32_MAX, [=](int i) { return values[i] == value ? -i : -INT32_MAX; });
  }

  // Like `max`, for an improve(best, i) that can use a key found so far to skip work.
  template <class F>
  static Key best_of(int n, Key best, F improve) {
    for (int i = 0; i < n; ++i) best = improve(best, i);
    return best;
  }

  // Writes each key(i) that is not 0 to `keys`, in any order, and returns how many. There is room
  // for n.
  template <class F>
  static int compact(int n, Key* keys, F key) {
    int count = 0;
    for (int i = 0; i < n; ++i) {
      const Key found = key(i);
      keys[count] = found;
      count += static_cast<int>(found != 0);
    }
    return count;
  }

  // A GPU may give one row to several teams, which all run the pipeline up to `join`. In
  // `share_total` each sums its part of the row's mass. `join` returns true only for the team that
  // goes on, and again if that team repeats the call. Its `sum_terms` then returns those totals
  // without a pass.
  static void share_total(const Row& /*row*/, float /*temperature*/, bool /*entropy*/) {}
  static bool join() { return true; }
  // What the team knows of a whole row's mass without a pass over it.
  static MassBounds bound_total(const Row& /*row*/, const Scale& /*scale*/) { return {}; }
  // Null unless `share_total` has found one: see `Plan::binned_total`.
  static const CutBracket* bracket_of_top_p() { return nullptr; }

  // Atomics, for words that several callbacks of one collective call may touch.
  static std::uint32_t load(const std::uint32_t& word) { return word; }
  static void store(std::uint32_t& word, std::uint32_t value) { word = value; }
  static void set_bits(std::uint32_t& word, std::uint32_t bits) { word |= bits; }
  static void clear_bits(std::uint32_t& word, std::uint32_t bits) { word &= ~bits; }
  static void raise(std::uint32_t& word, std::uint32_t value) { word = greater(word, value); }
  static void add_to(std::uint64_t& total, std::uint64_t term) { total += term; }
  // These two return the word's old value.
  static std::uint32_t add(std::uint32_t& word, std::uint32_t value) {
    return exchange(word, word + value);
  }
  static std::uint32_t exchange(std::uint32_t& word, std::uint32_t value) {
    const std::uint32_t old = word;
    word = value;
    return old;
  }
};

}  // namespace samedraw
