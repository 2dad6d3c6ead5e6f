// The CPU's Team: one thread with vectors, which borrows idle threads for passes over a long row.
#pragma once

#include "sampling/cpu/draw_pass.h"
#include "sampling/cpu/list_select.h"
#include "sampling/cpu/passes.h"
#include "sampling/cpu/repetition.h"

namespace samedraw::SAMEDRAW_ISA {

class CpuTeam : public SerialTeam<CpuTeam> {
 public:
  static constexpr int kListSize = kCpuListSize;

  explicit CpuTeam(const Worker& worker) : worker_(worker) {}

  [[nodiscard]] const Scratch& scratch() const { return worker_.scratch; }
  RowWork& work() { return work_; }

  template <class Test, class F>
  static void for_each_where(int n, Test test, F action) {
    int begin = 0;
    for (; begin + 64 <= n; begin += 64) {
      alignas(Ints) std::array<std::int32_t, 64> holds;
      for (int i = 0; i < 64; ++i) holds[i] = -static_cast<std::int32_t>(test(begin + i));
      std::uint64_t bits = 0;
      for (int i = 0; i < 64; i += kLanes) bits |= bitmask(load_as<Ints>(holds.data() + i)) << i;
      for_each_bit(bits, begin, action);
    }
    for (; begin < n; ++begin) {
      if (test(begin)) action(begin);
    }
  }

  // Has the long passes prefetch the row that this thread reads next.
  void look_ahead(DType dtype, int size) {
    const auto* row = static_cast<const char*>(worker_.next_row);
    if (row == nullptr) return;
    const int tile_bytes = kTileSize * size_of(dtype);
    ahead_ = {row, row + std::int64_t{size / kTileSize} * tile_bytes, tile_bytes};
  }

  Summary summarize(const Row& row, std::int64_t /*index*/) {
    look_ahead(row.dtype, row.size);
    float* tile_max = worker_.raw_tile_max;
    const int nans = in_parts(
        row, row.size * size_of(row.dtype) / kBytesPerRead,
        [&](TileRange range, Lookahead& /*ahead*/) {
          return summarize_tiles(row, range, tile_max);
        },
        [](auto a, auto b) { return a + b; });
    return {tile_max, nans};
  }

  static void refresh(const Row& row, const std::uint32_t* stale, float* tile_max) {
    for_each_where(
        row.tiles(), [=](int tile) { return stale[tile] != 0; },
        [&](int tile) { tile_max[tile] = edited_max(row, tile); });
  }

  static void lower_repeated(const Row& row, std::uint32_t* stale, float* tile_max) {
    lower_repeated_maxima(row, stale, tile_max);
  }

  static void write_row(const Row& row, float* dense) { write_tiles(row, dense); }

  template <class Term>
  Sums<Term> sum_terms(const Row& row, const Band& band, const Term& term) {
    return in_parts(
        row, parts_for(row, band),
        [&](TileRange range, Lookahead& ahead) { return sum_pass(row, range, band, term, ahead); },
        [](Sums<Term> a, const Sums<Term>& b) {
          for (int n = 0; n < Term::size; ++n) a[n] += b[n];
          return a;
        });
  }

  RoughMass rough_mass(const Row& row, const Band& band, const Scale& scale) {
    return {in_parts(
        row, parts_for(row, band),
        [&](TileRange range, Lookahead& ahead) {
          return rough_mass_pass(row, range, band, scale, ahead);
        },
        [](auto a, auto b) { return a + b; })};
  }

  Extent extent(const Row& row, const Band& band) {
    return in_parts(
        row, parts_for(row, band),
        [&](TileRange range, Lookahead& /*ahead*/) { return extent_pass(row, range, band); },
        [](Extent a, Extent b) {
          return Extent{lesser(a.lowest, b.lowest), greater(a.highest, b.highest)};
        });
  }

  static int collect(const Row& row, const Band& band, Key* keys, int room) {
    return collect_pass(row, band, keys, room);
  }

  static int write_bitmap(const Row& row, const Band& band, std::uint32_t* bitmap) {
    return bitmap_pass(row, band, bitmap);
  }

  template <class N>
  Key draw(const Row& row, const Band& band, const DrawWith<N>& draw, Key best) {
    const DrawPass pass(row, band, draw, worker_);
    const auto hash_tiles = [&](const Layer& layer) {
      return in_parts(
          row, parts_for_layer(row, layer),
          [&](TileRange range, Lookahead& ahead) {
            return pass.hash_tiles(layer, range, best, ahead);
          },
          [](Key a, Key b) { return greater(a, b); });
    };
    best = hash_tiles(pass.likeliest());
    const int low_hashes = pass.choose_low_hashes(best);
    best = pass.try_low_hashes(low_hashes, best, ahead_);
    return hash_tiles(pass.rest(low_hashes, best));
  }

  [[nodiscard]] Cut select(const Key* keys, int n, const Ranking& ranking, Mass need) const {
    SAMEDRAW_CHECK(n <= kListSize && need >= 1, "a selection takes something from a short list");
    return select_in_list(keys, n, ranking, need, worker_.levels);
  }

  static void sort(Key* keys, int n) { sort_keys(keys, n); }

 private:
  // The least work that pays for waking a thread, in tiles computed on and in bytes only read.
  static constexpr int kTilesPerPart = 192;
  static constexpr int kBytesPerRead = 240 << 10;

  [[nodiscard]] int parts_for(const Row& row, const Band& band) const {
    SAMEDRAW_CHECK(!band.empty(), "a pass is over a band that is not empty");
    return parts_for_layer(row, {value_of(band.lo), kInfinity});
  }

  [[nodiscard]] int parts_for_layer(const Row& row, Layer layer) const {
    return worker_.idle_threads < 2 ? 1 : count_tiles(row, layer) / kTilesPerPart;
  }

  template <class Pass, class Combine>
  auto in_parts(const Row& row, int parts, Pass pass,
                Combine combine) -> std::invoke_result_t<Pass, TileRange, Lookahead&> {
    const int tiles = row.tiles();
    parts = lesser(parts, lesser(worker_.idle_threads, kMaxRowParts));
    if (parts < 2) return pass({0, tiles}, ahead_);
    const int groups = (tiles + kTileGroup - 1) / kTileGroup;
    std::array<decltype(pass({}, ahead_)), kMaxRowParts> results{};
    auto task = [&](int part) {
      Lookahead nothing;
      results[part] = pass({groups * part / parts * kTileGroup,
                            lesser(groups * (part + 1) / parts * kTileGroup, tiles)},
                           nothing);
    };
    worker_.share(
        worker_.pool, parts,
        [](void* self, int part) { (*static_cast<decltype(task)*>(self))(part); }, &task);
    for (int part = 1; part < parts; ++part) results[0] = combine(results[0], results[part]);
    return results[0];
  }

  const Worker& worker_;
  Lookahead ahead_;
  RowWork work_{};
};

}  // namespace samedraw::SAMEDRAW_ISA
