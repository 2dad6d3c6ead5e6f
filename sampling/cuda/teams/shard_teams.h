// The Teams that work on a shard, which is a row whose first token is not token 0.
#pragma once

#include "sampling/cuda/teams/fast_team.h"
#include "sampling/shards/offer.h"

namespace samedraw::cuda {

struct ShardMemory {
  TeamMemory team;
  ShardJob job;  // the kernel's argument, where the functions that it calls can reach it
  ShardEntry entry;
  ShardColumns columns;
  int first_id;       // of those columns
  Decision decision;  // see `ShardRow::decision`
};

// The noise of the tokens from `first` on, numbered from 0.
struct ShiftedNoise {
  Noise noise;
  int first;

  [[nodiscard]] SAMEDRAW_INLINE std::uint32_t hash(int id) const { return noise.hash(first + id); }
  [[nodiscard]] SAMEDRAW_INLINE std::array<std::uint32_t, 4> four_hashes(int id) const {
    return noise.four_hashes(first + id);
  }
  SAMEDRAW_INLINE static double variate(std::uint32_t hash) { return Noise::variate(hash); }
};

class BlockShardTeam : public BlockTeam {
 public:
  static constexpr bool kWatermarks = true;

  SAMEDRAW_DEVICE static int first_id() { return shared_memory<ShardMemory>().first_id; }

  // A watermark draws only from the joined list, whose ids are the vocabulary's.
  using BlockTeam::draw;
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const Draw& draw, Key best) {
    return BlockTeam::draw(row, band, DrawWith<ShiftedNoise>{draw.scale, {draw.noise, first_id()}},
                           best);
  }
};

// For the first phase.
class FastShardTeam : public FastTeam {
 public:
  SAMEDRAW_DEVICE static int first_id() { return BlockShardTeam::first_id(); }

  // `find_frontier` from one pass. No token of the frontier scores much less than the first token,
  // or with no filter than the winner. Few tokens score that much, and they compare all pairs.
  SAMEDRAW_DEVICE static int list_frontier(const Distribution<FastShardTeam>& kept,
                                           const Noise& noise, bool filtered) {
    TeamMemory& memory = team_memory();
    const Row& row = kept.row();
    const DrawWith<ShiftedNoise> draw{kept.scale(), {noise, first_id()}};
    const auto score_of = [&](Key key) {
      return draw.score(value_of(key), id_of(key), draw.noise.hash(id_of(key)));
    };
    const Key first = make_key(kept.scale().top, kept.first());
    const Key first_score = filtered ? score_of(first) : Draw::initial_best();
    int size = 0;
    const auto list_rivals = [&](Sieve<ShiftedNoise> sieve, Key best) {
      sieve.goal -= 2 * kNearTie;
      size = collect_sifted<true>(row, sieve, memory.list.data(), kListSize, [&](int id, float x) {
        return draw.noise.hash(id) < draw.hash_limit(x, last_key(sieve.goal));
      });
      if (!fits(size)) return first_key(kInfinity);
      return best_of(size, best, [&](Key own, int i) {
        return greater(own, memory.spare[i] = score_of(memory.list[i]));
      });
    };
    const float* tile_noise = memory.tile_noise.data();
    const Key best =
        filtered ? list_rivals({kept.band(), draw, value_of(first_score), tile_noise}, first_score)
                 : draw_in_rounds(row, kept.band(), draw, tile_noise, first_score, list_rivals);
    if (gave_up()) return 0;

    const Key least = last_key(value_of(filtered ? first_score : best) - kNearTie);
    const Tickets tickets;
    share(size, [&](int i) {
      if (memory.list[i] == first || memory.spare[i] <= least) return;
      if (const int place = tickets.take(); place < kFewKeys)
        memory.few[place] = {memory.list[i], memory.spare[i]};
    });
    const int rivals = tickets.close();
    if (rivals > kFewKeys) {
      give_up();
      return 0;
    }
    return order_frontier(first, rivals);
  }

 private:
  // Each of `TeamMemory::few` is a key and its score. Leaves in the list `first`, and then in order
  // those keys that no earlier one outscores by more than a near tie.
  SAMEDRAW_DEVICE static int order_frontier(Key first, int rivals) {
    static_assert(kFewKeys <= kThreads);
    TeamMemory& memory = team_memory();
    const Weighed own = memory.few[lesser(thread_index(), kFewKeys - 1)];
    bool stays = thread_index() < rivals;
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < rivals && stays; ++i) {
      const Weighed other = memory.few[i];
      stays = other.level <= own.level || own.weight > last_key(value_of(other.weight) - kNearTie);
    }
    // `Block::compact` gives index i to thread i.
    const int count =
        compact(rivals, memory.spare.data(), [&](int /*i*/) { return stays ? own.level : 0; });
    for_each(count + 1, [&](int i) {
      const Key key = i < count ? memory.spare[i] : first;
      int place = i < count ? 1 : 0;
      SAMEDRAW_NO_UNROLL
      for (int j = 0; j < count; ++j) place += memory.spare[j] > key ? 1 : 0;
      memory.list[place] = key;
    });
    return count + 1;
  }
};

}  // namespace samedraw::cuda
