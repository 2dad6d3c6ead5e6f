// The CPU's Team: one thread with vectors, which borrows idle threads for passes over a long row.
#pragma once

#include "sampling/cpu/draw_pass.h"
#include "sampling/cpu/list_select.h"
#include "sampling/cpu/maxima.h"
#include "sampling/cpu/passes.h"
#include "sampling/cpu/top_k.h"

namespace samedraw::SAMEDRAW_ISA {

class CpuTeam : public SerialTeam<CpuTeam> {
 public:
  static constexpr int kListSize = kCpuListSize;

  explicit CpuTeam(const Worker& worker) : worker_(worker) {}

  [[nodiscard]] const Scratch& scratch() const { return worker_.scratch; }
  RowWork& work() { return work_; }

  void start_row(const RowWork& work) {
    work_ = work;
    work_.set_summary(summarize(work.raw, work.index));
  }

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

  // Tells the team whose rows it is about to read, so that their first read can do more.
  void start_entry(const StepJob& job, int index) {
    const Entry& entry = job.entries[index];
    if (entry.slot < 0 || (!entry.plan.edits && job.grammar.data == nullptr)) return;
    grammar_ = job.grammar;
    slot_ = job.slots.slots + entry.slot;
    // The penalties' counts then arrive from memory during the first read.
    const int counted = lesser(job.slots.states[entry.slot].num_counted, kFetchedCounts);
    for (int i = 0; i < counted; i += 16) {
      __builtin_prefetch(slot_->history.counted_ids + i, 0, 2);
      __builtin_prefetch(slot_->history.counts + i, 0, 2);
    }
  }

  Summary summarize(const Row& row, std::int64_t index) {
    look_ahead(row.dtype, row.size);
    const Row masked = with_bitmaps(row, index);
    float* tile_max = worker_.raw_tile_max;
    float* masked_max = masked.is_edited() ? scratch().tile_max : nullptr;
    const int nans = in_parts(
        row, row.size * size_of(row.dtype) / kBytesPerRead,
        [&](TileRange range, Lookahead& /*ahead*/) {
          return masked_max == nullptr ? summarize_tiles(row, range, tile_max)
                                       : summarize_masked(masked, range, tile_max, masked_max);
        },
        [](auto a, auto b) { return a + b; });
    return {tile_max, nans, masked_max, masked.repeated != nullptr};
  }

  static void refresh(const Row& row, const std::uint32_t* stale, float* tile_max) {
    for_each_where(
        row.tiles(), [=](int tile) { return stale[tile] != 0; },
        [&](int tile) { tile_max[tile] = edited_max(row, tile); });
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

  [[nodiscard]] int list_first(const Row& row, const Band& band, int count) const {
    return list_first_keys(row, band, count, scratch().list);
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
  static constexpr int kFetchedCounts = 4096;

  // The row under the edits that `Summary::masked_tile_max` covers. It comes back unedited if it
  // has two masks, or starts inside a word of their bitmaps, and the overlay then rescans its
  // tiles.
  [[nodiscard]] Row with_bitmaps(Row row, std::int64_t index) const {
    if (slot_ == nullptr || worker_.first_id % 32 != 0) return row;
    const auto* grammar = reinterpret_cast<const std::uint32_t*>(grammar_.row(index));
    if (grammar != nullptr && slot_->allowed != nullptr) return row;
    const auto own = [word = worker_.first_id / 32](const std::uint32_t* bitmap) {
      return bitmap == nullptr ? nullptr : bitmap + word;
    };
    row.allowed = own(grammar != nullptr ? grammar : slot_->allowed);
    row.repetition = slot_->penalties.repetition;
    if (row.repetition > 1) row.repeated = own(slot_->penalties.prompt);
    return row;
  }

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
  // Null unless `start_entry` has found edits.
  const Slot* slot_ = nullptr;
  IntMatrix grammar_;
  RowWork work_{};
};

}  // namespace samedraw::SAMEDRAW_ISA
