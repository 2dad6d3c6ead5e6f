// The draw over a row. A token can win only with a hash below a limit, which falls with its logit.
// There are two ways to find such tokens: hash all of a tile's ids, or turn each low hash back into
// its id. The first suits the few tiles with high logits, and the second all the others at once.
#pragma once

#include "sampling/cpu/hashes.h"
#include "sampling/cpu/passes.h"

namespace samedraw::SAMEDRAW_ISA {

template <class N>
class DrawPass {
 public:
  DrawPass(const Row& row, const Band& band, const DrawWith<N>& draw, const Worker& worker)
      : row_(row), band_(band), draw_(draw), worker_(worker) {}

  // These tiles go first, since a high score early rules more tokens out.
  [[nodiscard]] Layer likeliest() const {
    const float likely = round_up(draw_.scale.top - 3.0 * draw_.scale.temperature);
    return {greater(value_of(band_.lo), likely), kInfinity};
  }

  // The other tiles that can beat `best` with a hash of `from_hash` or more.
  [[nodiscard]] Layer rest(int from_hash, Key best) const {
    const double depth = Draw::limit_bits(best) - log2_below(static_cast<float>(from_hash) + 0.5F);
    const float least = round_up(draw_.scale.top - depth * kLn2 * draw_.scale.temperature);
    return {greater(value_of(band_.lo), least), from_ordinal(ordinal(likeliest().least) - 1)};
  }

  // How many hashes `try_low_hashes` should take, for the least work on the `rest`.
  [[nodiscard]] int choose_low_hashes(Key best) const {
    if (!kInvertible) return 0;
    int chosen = 0;
    int least_cost = kTileCost * count_tiles(row_, rest(0, best));
    for (int hashes = kLowHashes; hashes >= kHashBlock; hashes /= 2) {
      if (hashes >= least_cost) continue;
      const int of_tiles = kTileCost * count_tiles(row_, rest(hashes, best));
      if (of_tiles >= least_cost) break;  // fewer hashes would leave yet more tiles
      if (hashes + of_tiles < least_cost) chosen = hashes;
      least_cost = lesser(least_cost, hashes + of_tiles);
    }
    return chosen;
  }

  // Scores every token whose hash is below `end`.
  [[nodiscard]] SAMEDRAW_PASS Key try_low_hashes(int end, Key best, Lookahead& lookahead) const {
    if constexpr (kInvertible) {
      const N noise = draw_.noise;
      const auto first = static_cast<std::uint32_t>(worker_.first_id);
      const auto size = static_cast<std::uint32_t>(row_.size);
      const std::uint32_t* unmixed = worker_.noise.unmixed_hashes;
      Lookahead ahead = lookahead;
      for (int block = 0; block < end; block += kHashBlock) {
        ahead.fetch_tile();
        Words least = ~Words{};
#pragma GCC unroll 8
        for (int hash = block; hash < block + kHashBlock; hash += kLanes)
          least = lane_min(noise.id_of_unmixed(load_as<Words>(unmixed + hash)), least);
        if (bitmask(least < first + size) == 0) continue;
        for (int hash = block; hash < block + kHashBlock; ++hash) {
          const std::uint32_t id = noise.id_of_unmixed(unmixed[hash]) - first;
          if (id < size) best = better_of(best, static_cast<int>(id), hash);
        }
      }
      lookahead = ahead;
    }
    return best;
  }

  [[nodiscard]] Key hash_tiles(const Layer& layer, TileRange range, Key best,
                               Lookahead& ahead) const {
    for (int group = range.begin; group < range.end; group += kTileGroup) {
      const std::uint64_t tiles = tiles_in(row_, group, range.end, layer);
      if (tiles != 0) best = run_group(group, tiles, best, ahead);
    }
    return best;
  }

 private:
  static constexpr bool kInvertible = std::is_same_v<N, Noise>;
  static constexpr int kHashBlock = 256;
  // Hashing a tile takes about as long as undoing this many hashes.
  static constexpr int kTileCost = 192;
  static constexpr int kFewCandidates = 4;

  [[nodiscard]] SAMEDRAW_INLINE const std::uint32_t* premixed_ids() const {
    return worker_.noise.premixed_ids + worker_.first_id;
  }

  // log2 of the limit on the hash of a token with logit `x`.
  [[nodiscard]] SAMEDRAW_INLINE Floats limit_bits(Floats x, Key best) const {
    const Floats depth = lane_max(draw_.scale.gap(x) * -draw_.scale.slope, Floats{});
    return Draw::limit_bits(best) - depth;
  }

  // Finds each tile's lowest hash in a branch-free loop, then scores only the tiles where that hash
  // could win.
  [[nodiscard]] __attribute__((noinline)) Key run_group(int group, std::uint64_t tiles, Key best,
                                                        Lookahead& lookahead) const {
    alignas(Ints) std::array<std::int32_t, kTileGroup> least_halves{};
    Lookahead ahead = lookahead;
    for_each_bit(tiles, 0, [&, noise = draw_.noise, ids = premixed_ids()](int i) {
      ahead.fetch_tile();
      least_halves[i] = lowest_high_half(TileHashes<N>::least(noise, ids, group + i));
    });
    lookahead = ahead;
    std::uint64_t candidates = 0;
    for (int i = 0; i < kTileGroup; i += kLanes) {
      // `log2_below` of the hash, whose low 16 bits were dropped. A half of 0 passes any limit.
      const Floats least = __builtin_convertvector(load_as<Ints>(&least_halves[i]), Floats);
      const Floats bits =
          __builtin_convertvector(bits_as<Ints>(least), Floats) * 0x1p-23F - (127.0F - 16);
      candidates |= bitmask(bits <= limit_bits(load(row_.tile_max + group + i), best)) << i;
    }
    for_each_bit(candidates & tiles, 0, [&](int i) {
      const std::uint64_t limit = draw_.hash_limit(row_.tile_max[group + i], best);
      if (static_cast<std::uint64_t>(least_halves[i]) << 16 < limit)
        best = run_tile(group + i, static_cast<std::uint32_t>(limit - 1) | 0xffffU, best);
    });
    return best;
  }

  // A bit for each of a tile's 64 tokens from `half` that may beat `best`. It is tighter than the
  // tile's limit: a token's limit on its hash is the top token's, scaled by their ratio of masses.
  [[nodiscard]] std::uint64_t high_enough(const TileHashes<N>& hashes, int tile, int half,
                                          Key best) const {
    const Scale scale = draw_.scale;
    if (scale.infinite()) return ~std::uint64_t{0};
    alignas(Floats) TileBuffer buffer;
    open_tile(row_, tile, buffer);
    // Hashes are compared without their low 16 bits.
    const float per_mass = Draw::loose_limit(0, best) * (0x1p-16F / kTopMass);
    const float lo = value_of(band_.lo);
    std::uint64_t bits = 0;
    for (int i = 0; i < 64; i += kLanes) {
      const Floats x = load(buffer.data() + half + i);
      const Floats mass = scale.weight(scale.gap(lane_max(x, splat(scale.floor))));
      const auto hash = bits_as<Ints>(hashes.from(half + i) >> 16);
      bits |= bitmask((x >= lo) & (__builtin_convertvector(hash, Floats) <= mass * per_mass)) << i;
    }
    return bits;
  }

  [[nodiscard]] Key run_tile(int tile, std::uint32_t highest_hash, Key best) const {
    const TileHashes<N> hashes(draw_.noise, premixed_ids(), tile);
#pragma GCC unroll 1
    for (int half = 0; half < kTileSize; half += 64) {
      const int begin = tile * kTileSize + half;
      std::uint64_t bits = 0;
      for (int i = 0; i < 64; i += kLanes) {
        bits |= bitmask(hashes.from(half + i) <= highest_hash) << i;
      }
      if (__builtin_popcountll(bits) > kFewCandidates)
        bits &= high_enough(hashes, tile, half, best);
      for_each_bit(bits, begin,
                   [&](int id) { best = better_of(best, id, hashes.at(id - tile * kTileSize)); });
    }
    return best;
  }

  [[nodiscard]] SAMEDRAW_INLINE Key better_of(Key best, int id, std::uint32_t hash) const {
    if (id >= row_.size) return best;
    const float x = row_.at(id);
    return band_.contains(make_key(x, id)) ? draw_.better_of(best, x, id, hash) : best;
  }

  const Row& row_;
  Band band_;
  DrawWith<N> draw_;
  const Worker& worker_;
};

}  // namespace samedraw::SAMEDRAW_ISA
