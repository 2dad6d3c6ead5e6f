// A Team is the group of threads that works on one row: one thread with vectors on the CPU, a
// block on CUDA. The pipeline is written once, as templates over it.
//
// All threads of a team run the same control flow and hold the same locals. They write memory only
// inside the collective calls below, each of which starts and ends with a barrier and returns the
// same value to all. Callbacks may run in any order, at the same time, and must not call
// collectives. `SerialTeam` shows the loops and atomics. A team that samples also has:
//
//   kListSize                       how many keys `Scratch::list` and `spare` hold; at least 1024
//   scratch()                       its `Scratch`
//   keep_near(slot)                 the slot, or a copy that is quicker to read
//   summarize(row, index)           the `Summary` of row `index` of the job's logits
//   refresh(row, stale, tile_max)   recomputes tile_max[t] from `row.at` where stale[t] is not 0
//   sum_terms(row, band, term)      the `Sums` of a term (see arithmetic.h) over a band
//   extent(row, band)               the `Extent` of a band's logits
//   collect(row, band, keys, room)  writes a band's keys, in any order, and returns how many there
//                                   are; if they do not fit, any number above `room`
//   draw(row, band, draw, best)     the largest of `best` and the `draw.score` of a band's tokens
//   select(keys, n, ruler, need)    the `Cut` of a list of at most kListSize keys, left unchanged
//   sort(keys, n)                   largest first, of `spare`, or of `long_list`, spoiling `spare`
//
// A band that is passed to these is never empty, though it may hold no token.
#pragma once

#include <cstdint>

#include "sampling/order.h"

namespace samedraw {

// A team's working memory. Nothing in it lasts from one row to the next.
struct Scratch {
  Key* list;
  Key* spare;
  // Present under `Needs::edits`.
  float* tile_max;         // one per tile
  std::uint32_t* stale;    // one per tile
  std::uint32_t* allowed;  // kTileWords per tile
  std::uint32_t* touched;  // kTileWords per tile
  float* edited;           // one per token
  // Present under `Needs::long_lists`; one per token.
  Key* long_list;
  std::uint32_t* marks;  // may share its memory with `long_list`
};

struct Summary {
  const float* tile_max;
  int num_nans;
};

// +inf and -inf for a band with no token.
struct Extent {
  float lowest;
  float highest;
};

struct Cut {
  // The highest `ruler.level` such that the keys at or above it weigh at least `need`, which is at
  // least 1. It has no meaning if `total` is below `need`.
  std::uint64_t level;
  // The `ruler.weight` of all the keys.
  std::uint64_t total;
};

// The loops of a team of one thread. `Tag` keeps each instruction set's copy apart.
template <class Tag = void>
struct SerialTeam {
  template <class F>
  static void once(F action) {
    action();
  }

  template <class F>
  static void for_each(int n, F action) {
    for (int i = 0; i < n; ++i) action(i);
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

  // For words that several callbacks of one collective call may touch.
  static std::uint32_t load(const std::uint32_t& word) { return word; }
  static void store(std::uint32_t& word, std::uint32_t value) { word = value; }
  static void set_bits(std::uint32_t& word, std::uint32_t bits) { word |= bits; }
  static void clear_bits(std::uint32_t& word, std::uint32_t bits) { word &= ~bits; }
  static void raise(std::uint32_t& word, std::uint32_t value) { word = greater(word, value); }
  static std::uint32_t exchange(std::uint32_t& word, std::uint32_t value) {
    const std::uint32_t old = word;
    word = value;
    return old;
  }
};

}  // namespace samedraw
