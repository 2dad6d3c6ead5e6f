#include "dp/replica_batch.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "sampling/cpu/kernels.h"
#include "sampling/jobs/columns.h"
#include "sampling/shards/owned.h"
#include "sampling/support/block_layout.h"

namespace samedraw::dp {
namespace {

constexpr std::size_t kCheckBytes = 8;

constexpr std::size_t in_words(std::size_t bytes) { return (bytes + 7) / 8 * 8; }

// Of one row.
std::int64_t result_bytes(const TableShape& shape, const ReportOptions& report, int vocab_size) {
  const Place next = Place{}.after(1, report, vocab_size, shape.columns);
  std::int64_t bytes = sizeof(Choice);
  for_each_column<Table>([&](auto column) {
    if (has_column(shape, column.cells))
      bytes += column.start(next, shape.columns) * sizeof column.blank;
  });
  return bytes;
}

}  // namespace

bool ReplicaBatch::moves_rows() const {
  return layout == Layout::vocab &&
         std::ranges::any_of(requests_of, [](std::size_t count) { return count > 0; });
}

void ReplicaBatch::lay_out(const RunnerParts& runner, std::shared_ptr<const Batch> batch,
                           const Stepper& own_stepper, int rank, std::optional<int> most_owned) {
  whole = std::move(batch);
  capturable = most_owned && !moves_rows() && whole->manifest->shape.top == 0;
  lay_out_messages(runner);
  if (most_owned && capturable) make_room_for_any(*most_owned);
  if (requests_of[rank] > 0 || (capturable && layout == Layout::replicated))
    pick_own(runner, own_stepper, rank);
}

// A second message has the sums of the requests that are sampled from shards and a check of each
// other request, and then the results of those that its sender owns.
void ReplicaBatch::lay_out_messages(const RunnerParts& runner) {
  const Manifest& manifest = *whole->manifest;
  entries.resize(owners.size());
  std::int64_t first = sizeof(MessageHead);
  std::int64_t second = sizeof(MessageHead);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (whole->slots[i] < 0) continue;
    if (owners[i] != kNoOwner) {
      entries[i].check_at = std::exchange(second, second + kCheckBytes);
      continue;
    }
    const ShardPlan plan = shard_plan_for(runner.requests.record(whole->slots[i])->request.slot());
    entries[i] = {plan, first, second, kNoOwner, 0, {}, 0};
    first += manifest.entries[i].rows * plan.summary_bytes();
    second += std::int64_t{manifest.entries[i].rows} * plan.sums_bytes();
  }
  second_bytes.assign(rows_of.size(), second);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (owners[i] == kNoOwner) continue;
    const Manifest::Entry& entry = manifest.entries[i];
    const std::int64_t each = result_bytes(manifest.shape, entry.request->ask, manifest.vocab_size);
    entries[i].second_at = static_cast<std::int64_t>(second_bytes[owners[i]]);
    entries[i].owner = owners[i];
    entries[i].result_bytes = each;
    second_bytes[owners[i]] += entry.rows * each;
  }
  for (std::size_t& bytes : second_bytes) bytes = in_words(bytes);
  if (layout != Layout::vocab) return;
  first_bytes = first;
  if (second == sizeof(MessageHead) && !moves_rows()) second_bytes.assign(rows_of.size(), 0);
}

void ReplicaBatch::make_room_for_any(int most_owned) {
  if (layout == Layout::vocab) {
    first_bytes = sizeof(MessageHead) + rows * kMostSummaryBytes;
    return second_bytes.assign(rows_of.size(), sizeof(MessageHead) + rows * kMostSumsBytes);
  }
  for (std::size_t rank = 0; rank < rows_of.size(); ++rank) {
    TableShape shape = whole->manifest->shape;
    shape.rows = layout == Layout::rows
                     ? std::ssize(rows_of[rank])
                     : std::min(rows, std::int64_t{most_owned} * whole->manifest->max_tokens);
    second_bytes[rank] = in_words(sizeof(MessageHead) + entries.size() * kCheckBytes +
                                  shape.rows * sizeof(Choice) + shape.bytes());
  }
}

// Its output has the arrays and the widths of the whole step's. With replicated logits it has all
// the entries too, of which other ranks' are idle, so that the logits need no copy.
void ReplicaBatch::pick_own(const RunnerParts& runner, const Stepper& own_stepper, int rank) {
  const bool replicated = layout == Layout::replicated;
  const Manifest& all = *whole->manifest;
  auto manifest =
      std::make_shared<Manifest>(Manifest{all.vocab_size, {}, all.max_tokens, all.shape});
  auto batch = std::make_shared<Batch>();
  batch->owner = &own_stepper;
  batch->has_room = true;
  Place next;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const bool owned = owners[i] == rank;
    if (!owned && !replicated) continue;
    Manifest::Entry entry = all.entries[i];
    if (!replicated) {
      entry.place = next;
      next = next.after(entry.rows, entry.request->ask, all.vocab_size, all.shape.columns);
    }
    entries[i].own_index = static_cast<int>(batch->slots.size());
    entries[i].own_place = entry.place;
    batch->slots.push_back(owned ? whole->slots[i] : -1);
    batch->serials.push_back(whole->serials[i]);
    if (!whole->host_drafts.empty()) batch->host_drafts.push_back(whole->host_drafts[i]);
    if (owned && runner.requests.record(whole->slots[i])->request.has_processors())
      batch->processed_rows += entry.rows;
    manifest->entries.push_back(std::move(entry));
  }
  if (!replicated) manifest->shape.rows = next.row;
  batch->manifest = std::move(manifest);
  own = std::move(batch);
}

ReplicaMemory::ReplicaMemory(const ReplicaBatch& batch, int rank, int width, std::byte* base)
    : tile_stride(divide_up(tiles_for(width), kTileGroup) * kTileGroup) {
  constexpr std::size_t kAlignment = 16;
  BlockLayout block(base, kAlignment);
  const std::size_t ranks = batch.second_bytes.size();
  const std::size_t shard_rows = batch.layout == Layout::vocab ? batch.rows : 0;
  const Manifest none;
  const Manifest& own = batch.own ? *batch.own->manifest : none;
  block.place(entries, batch.entries.size());
  block.place(first_starts, ranks);
  block.place(second_starts, ranks);
  block.place(first_sent, batch.first_bytes);
  block.place(first_received, ranks * batch.first_bytes);
  block.place(second_sent, std::max(batch.second_bytes[rank], sizeof(MessageHead)));
  block.place(second_received, std::reduce(batch.second_bytes.begin(), batch.second_bytes.end()));
  block.place(own_output, own.bytes());
  block.place(own_drafts, own.entries.size() * (own.max_tokens - 1));
  block.place(decisions, shard_rows);
  block.place(tile_max, shard_rows * tile_stride);
  bytes = block.bytes();
}

}  // namespace samedraw::dp
