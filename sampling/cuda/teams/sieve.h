// The passes that want few of the tokens that they read: those that list, count or draw from a
// band. They work in two steps. First each thread compares 32 logits, as the caller stored them,
// with the band's ends, and queues the tokens that may be wanted. Then the threads share that queue
// evenly, and apply the edits to one token at a time.
#pragma once

#include "sampling/cuda/primitives/scan.h"

namespace samedraw::cuda {

// A word of a bitmap stands for this many tokens.
inline constexpr int kWordTokens = 32;

// Which tokens a pass wants: those of a band, less some that cannot score `goal` in a draw.
template <class N>
struct Sieve {
  Band band;
  DrawWith<N> draw;
  float goal;
  const float* tile_noise;  // null, or as in `RowSummary`

  [[nodiscard]] SAMEDRAW_DEVICE float least_logit(int tile) const {
    return draw.least_logit(tile_noise != nullptr ? tile_noise[tile] : Draw::most_noise(0), goal);
  }

  // Drops those of a word's `tokens` whose hash is too high. With few, the second step is quicker.
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t contenders(std::uint32_t tokens, int first_id,
                                                         float tile_max) const {
    if ((goal == -kInfinity) | (__popc(tokens) <= kWordTokens / 4)) return tokens;
    const std::uint64_t limit = draw.hash_limit(tile_max, last_key(goal));
    if (limit == 0) return 0;
    std::uint32_t low_hashes = 0;
    SAMEDRAW_NO_UNROLL
    for (int first = 0; first < kWordTokens; first += 4) {
      const auto hashes = draw.noise.four_hashes(first_id + first);
      std::uint32_t four = 0;
      SAMEDRAW_UNROLL
      for (int i = 0; i < 4; ++i)
        four |= hashes[i] <= static_cast<std::uint32_t>(limit - 1) ? 1U << i : 0;
      low_hashes |= four << first;
    }
    return tokens & low_hashes;
  }
};

SAMEDRAW_DEVICE Sieve<Noise> whole_band(const Band& band) {
  return {band, {Scale::of(0, 1), Noise(0, 0)}, -kInfinity, nullptr};
}

// A word's tokens on their way from memory, with its words of the row's bitmaps.
template <bool kRegular>
class PendingWord {
 public:
  SAMEDRAW_DEVICE PendingWord(const Row& row, DType dtype)
      : row_(row), reader_(row.data, dtype, row.size) {}

  // `id` may be past the row's end.
  SAMEDRAW_DEVICE void start(int id) {
    reader_.fetch(id, fetched_[0]);
    reader_.fetch(id + kSegment, fetched_[1]);
    const auto word = static_cast<unsigned>(lesser(id, row_.size - 1)) / kWordTokens;
    if (row_.allowed != nullptr) allowed_ = row_.allowed[word];
    if (row_.touched != nullptr) touched_ = row_.touched[word];
    if (row_.repeated != nullptr) repeated_ = row_.repeated[word];
  }

  SAMEDRAW_DEVICE void finish(int id) {
    reader_.align(id, fetched_[0]);
    reader_.align(id + kSegment, fetched_[1]);
  }

  // The methods below give a bit for each token. This one compares the stored logits. It adds the
  // bits up as floats, since a branch or a predicate would wait a dozen cycles for each comparison.
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t at_least(float lowest) const {
    std::array<float, 2> sums = {0x1p23F, 0x1p23F};  // so that a sum's low bits are an integer
    SAMEDRAW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Segment x = reader_.decode(fetched_[half]);
      SAMEDRAW_UNROLL
      for (int i = 0; i < kSegment; ++i)
        sums[half] =
            __builtin_fmaf(x[i] >= lowest ? 1.0F : 0.0F, static_cast<float>(1 << i), sums[half]);
    }
    return bits_as<std::uint32_t>(sums[1]) << kSegment |
           (bits_as<std::uint32_t>(sums[0]) & kWholeSegment);
  }
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t allowed(int id) const {
    const int inside = greater(row_.size - id, 0);
    return inside >= kWordTokens ? allowed_ : allowed_ & (bit_of(inside) - 1);
  }
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t changed() const { return touched_ | repeated_; }
  [[nodiscard]] SAMEDRAW_DEVICE std::uint32_t may_have_risen() const {
    return row_.repetition < 1 ? changed() : touched_;
  }

 private:
  const Row row_;
  SegmentReader<kRegular> reader_;
  std::array<Fetched, 2> fetched_{};
  std::uint32_t allowed_ = ~0U;
  std::uint32_t touched_ = 0;
  std::uint32_t repeated_ = 0;
};

// Some of `TeamMemory::open_tiles`. A queued token is its place among their tokens.
struct TileBatch {
  int first;
  int tiles;
  Counter queued;
  // A pass that only counts need not queue the tokens that are sure to be inside. Their bits go to
  // `bitmap`, unless that is null.
  bool counts;
  std::uint32_t* bitmap;
};

// The first step. Returns how many tokens this thread counted.
template <bool kRegular, class N>
SAMEDRAW_DEVICE int queue_tokens_of(const Row& row, DType dtype, const Sieve<N>& sieve,
                                    const TileBatch& batch) {
  assume_shared(&row);
  TeamMemory& memory = team_memory();
  const auto first_id = [&](unsigned word) {
    return static_cast<int>(memory.open_tiles[batch.first + word / kTileWords] * kTileSize +
                            word % kTileWords * kWordTokens);
  };
  const int words = batch.tiles * kTileWords;
  int word = thread_index();
  if (word >= words) return 0;
  const float* maxima = row.tile_max;
  PendingWord<kRegular> pending(row, dtype);
  int id = first_id(word);
  pending.start(id);
  const BandEnds ends(sieve.band);
  int counted = 0;
  SAMEDRAW_NO_UNROLL
  do {
    const int own = id;
    const auto tile = static_cast<int>(static_cast<unsigned>(own) / kTileSize);
    const float tile_max = maxima[tile];
    const float lowest = greater(ends.lowest(own), sieve.least_logit(tile));
    pending.finish(own);
    const std::uint32_t allowed = pending.allowed(own);
    const std::uint32_t high = pending.at_least(lowest) & allowed;
    std::uint32_t inside = high & ~pending.changed();
    if (ends.is_below(tile_max, own)) [[unlikely]]
      inside &= ~pending.at_least(ends.ceiling(own, kWordTokens));
    std::uint32_t tokens =
        inside | (high & pending.changed()) | (pending.may_have_risen() & allowed);
    const int place = word * kWordTokens;
    word += kThreads;
    if (word < words) pending.start(id = first_id(word));
    if (tokens == 0) continue;

    if (batch.counts & !ends.splits(own, kWordTokens)) {
      counted += __popc(inside);
      tokens &= ~inside;
      if (batch.bitmap != nullptr) batch.bitmap[static_cast<unsigned>(own) / kWordTokens] = inside;
      if (tokens == 0) continue;
    }
    tokens = sieve.contenders(tokens, own, tile_max);
    int ticket = batch.queued.take(__popc(tokens));
    if (ticket + __popc(tokens) > kQueuedTokens) continue;
    for_each_bit(tokens,
                 [&](int i) { memory.queue[ticket++] = static_cast<std::uint16_t>(place + i); });
  } while (word < words);
  return counted;
}

template <class N>
SAMEDRAW_OUTLINE int queue_irregular_tokens(const Row& row, Sieve<N> sieve, TileBatch batch) {
  return queue_tokens_of<false>(row, row.dtype, sieve, batch);
}

template <DType kType, class N>
SAMEDRAW_OUTLINE int queue_regular_tokens(const Row& row, Sieve<N> sieve, TileBatch batch) {
  return queue_tokens_of<true>(row, kType, sieve, batch);
}

// With `kHot`, the usual case is inlined.
template <bool kHot, class N>
SAMEDRAW_DEVICE int queue_tokens(const Row& row, const Sieve<N>& sieve, const TileBatch& batch) {
  const bool regular = is_regular(row.data, row.size);
  if (regular & (row.dtype == DType::bfloat16)) [[likely]] {
    return kHot ? queue_tokens_of<true>(row, DType::bfloat16, sieve, batch)
                : queue_regular_tokens<DType::bfloat16>(row, sieve, batch);
  }
  if (!regular) return queue_irregular_tokens(row, sieve, batch);
  return row.dtype == DType::float32 ? queue_regular_tokens<DType::float32>(row, sieve, batch)
                                     : queue_regular_tokens<DType::float16>(row, sieve, batch);
}

// Calls visit(id, logit), on some thread, for the tokens that `sieve` wants and for some others of
// its band. After each batch of them, all threads call end_batch(tokens that the thread counted),
// which has a barrier, may raise the sieve's goal, and returns whether to go on. Starts with a
// barrier.
//
// `row` itself is in shared memory, as those of `RowWork` are. With `kHot`, which is for the fast
// path, its arrays by tile are there too.
template <bool kHot, class N, class Visit, class End>
SAMEDRAW_DEVICE void sift(const Row& row, const Sieve<N>& sieve, Visit visit, End end_batch,
                          bool counts = false, std::uint32_t* bitmap = nullptr) {
  constexpr int kLeastTiles = kQueuedTokens / kTileSize;
  constexpr int kMostTiles = (UINT16_MAX + 1) / kTileSize;
  assume_shared(&row);
  TeamMemory& memory = team_memory();
  const Row copy = row;
  if (kHot) assume_shared(copy.tile_max);
  Counter queued(memory.num_queued);
  int tiles = kMostTiles;
  int begin = 0;
  do {
    const int end = kHot ? copy.tiles() : lesser(begin + kSharedTiles, copy.tiles());
    const int open = list_tiles({begin, end}, [&](int tile) {
      return copy.tile_max[tile] >= fmaxf(value_of(sieve.band.lo), sieve.least_logit(tile));
    });
    begin = end;
    SAMEDRAW_NO_UNROLL
    for (int first = 0; first < open;) {
      tiles = lesser(tiles, open - first);
      const int counted = queue_tokens<kHot>(row, sieve, {first, tiles, queued, counts, bitmap});
      __syncthreads();
      const int size = queued.taken();
      queued = Counter(memory.num_queued);
      const bool fits = size <= kQueuedTokens;
      Block::share(fits ? size : 0, [&](int i) {
        const unsigned place = memory.queue[i];
        const auto id = static_cast<int>(memory.open_tiles[first + place / kTileSize] * kTileSize +
                                         place % kTileSize);
        const float x = copy.at(id);
        if (sieve.band.contains(make_key(x, id))) visit(id, x);
      });
      if (fits) first += tiles;
      const bool is_last = (first == open) & (end == copy.tiles());
      if (!end_batch(fits ? counted : 0) || is_last) return;
      // The next batch aims to fill three quarters of the queue. One that overflowed is done again
      // with fewer tiles, and kLeastTiles always fit.
      tiles =
          lesser(greater(tiles * (kQueuedTokens * 3 / 4) / (size + 1), kLeastTiles), kMostTiles);
    }
  } while (!kHot && begin < copy.tiles());
}

// Also sets the tokens' bits in a cleared `bitmap`, unless that is null.
template <bool kHot>
SAMEDRAW_OUTLINE int count_band(const Row& row, Band band, std::uint32_t* bitmap) {
  std::uint32_t own = 0;
  std::uint32_t total = 0;
  const auto visit = [&](int id, float /*x*/) {
    ++own;
    if (!kHot && bitmap != nullptr) atomicOr(bitmap + id / kWordTokens, bit_of(id));
  };
  const auto end_batch = [&](int counted) {
    total = reduce<Add>(own += counted);
    return true;
  };
  sift<kHot>(row, whole_band(band), visit, end_batch, true, kHot ? nullptr : bitmap);
  return static_cast<int>(total);
}

// Lists the keys of the tokens that pass keep(id, logit). If they are more than `room`, it fills
// that, and returns any larger number.
template <bool kHot, class N, class Keep>
SAMEDRAW_DEVICE int collect_sifted(const Row& row, const Sieve<N>& sieve, Key* keys, int room,
                                   Keep keep) {
  const Counter found(team_memory().num_found);
  int size = 0;
  const auto visit = [&](int id, float x) {
    if (!keep(id, x)) return;
    if (const int place = found.take(); place < room) keys[place] = make_key(x, id);
  };
  sift<kHot>(row, sieve, visit, [&](int /*counted*/) {
    __syncthreads();
    size = found.taken();
    return size <= room;
  });
  return size;
}

SAMEDRAW_OUTLINE inline int collect_band(const Row& row, Band band, Key* keys, int room) {
  return collect_sifted<false>(row, whole_band(band), keys, room,
                               [](int /*id*/, float /*x*/) { return true; });
}

// Gumbel-max by branch and bound. A tile's maximum and its largest noise bound its best score. The
// first round reads the tiles whose bound is near the highest, and usually finds a score that rules
// out the rest. Otherwise further rounds lower the goal. round(sieve, best) must return the larger
// of `best` and every score that reaches the sieve's goal.
template <class N, class Round>
SAMEDRAW_DEVICE Key draw_in_rounds(const Row& row, const Band& band, const DrawWith<N>& draw,
                                   const float* tile_noise, Key best, Round round) {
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
    best = round(Sieve<N>{band, draw, goal, tile_noise}, best);
    if (value_of(best) >= goal) return best;
  }
}

// The largest of `opening` and the scores of a band's tokens.
template <bool kHot, class N>
SAMEDRAW_DEVICE Key best_score(const Row& row, const Band& band, const DrawWith<N>& draw,
                               const float* tile_noise, Key opening) {
  return draw_in_rounds(row, band, draw, tile_noise, opening, [&](Sieve<N> sieve, Key best) {
    const auto visit = [&](int id, float x) {
      best = draw.better_of(best, x, id, draw.noise.hash(id));
    };
    sift<kHot>(row, sieve, visit, [&](int /*counted*/) {
      best = reduce<Max>(best);
      sieve.goal = fmaxf(sieve.goal, value_of(best));
      return true;
    });
    return best;
  });
}

template <class N>
SAMEDRAW_OUTLINE Key draw_in_band(const Row& row, Band band, DrawWith<N> draw,
                                  const float* tile_noise, Key opening) {
  return best_score<false>(row, band, draw, tile_noise, opening);
}

}  // namespace samedraw::cuda
