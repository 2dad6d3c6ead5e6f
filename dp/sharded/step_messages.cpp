#include "dp/sharded/step_messages.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "dp/sharded/sharded_batch.h"
#include "sampling/jobs/columns.h"
#include "sampling/row/row.h"
#include "sampling/support/block_layout.h"

namespace samedraw::dp {
namespace {

constexpr std::size_t kCheckBytes = 8;

constexpr std::size_t in_words(std::size_t bytes) { return (bytes + 7) / 8 * 8; }

// The size of one row's results in its owner's second message.
std::int64_t result_bytes(const TableShape& shape, const ReportOptions& report, int vocab_size) {
  const Place next = Place{}.after(1, report, vocab_size, shape.columns);
  std::int64_t bytes = kChoiceBytes;
  for_each_column<Table>([&](auto column) {
    if (has_column(shape, column.cells))
      bytes += column.start(next, shape.columns) * sizeof column.blank;
  });
  return bytes;
}

}  // namespace

// The first message has an offer of each row that is sampled from shards. The second starts alike
// on all ranks: it has the sums of those rows, and a checksum of the state of each request that has
// an owner. It ends with the results of the requests that its sender owns.
StepMessages::StepMessages(const ShardedBatch& batch, std::span<const ShardPlan> plans)
    : entries(plans.size()) {
  const Manifest& manifest = *batch.whole->manifest;
  std::int64_t first = sizeof(MessageHead);
  std::int64_t second = sizeof(MessageHead);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!manifest.entries[i].request) continue;
    ShardEntry& entry = entries[i];
    entry.plan = plans[i];
    entry.owner = batch.owners[i];
    const std::int64_t rows = manifest.entries[i].rows;
    if (entry.owner != ShardedBatch::kNoOwner) {
      entry.check_at = std::exchange(second, second + kCheckBytes);
    } else {
      entry.first_at = std::exchange(first, first + rows * entry.plan.offer_bytes());
      entry.second_at = std::exchange(second, second + rows * entry.plan.sums_bytes());
    }
  }
  second_bytes.assign(batch.rows_of.size(), second);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const int owner = batch.owners[i];
    if (owner == ShardedBatch::kNoOwner) continue;
    const Manifest::Entry& entry = manifest.entries[i];
    entries[i].second_at = static_cast<std::int64_t>(second_bytes[owner]);
    entries[i].result_bytes =
        result_bytes(manifest.shape, entry.request->report, manifest.vocab_size);
    second_bytes[owner] += entry.rows * entries[i].result_bytes;
  }
  for (std::size_t& bytes : second_bytes) bytes = in_words(bytes);
  if (batch.layout != Layout::vocab) return;
  first_bytes = first;
  if (second == sizeof(MessageHead)) std::ranges::fill(second_bytes, 0);
}

void StepMessages::make_room_for_any(const ShardedBatch& batch, int most_owned) {
  if (batch.layout == Layout::vocab) {
    first_bytes = sizeof(MessageHead) + batch.rows * kMostOfferBytes;
    std::ranges::fill(second_bytes, sizeof(MessageHead) + batch.rows * kMostSumsBytes);
    return;
  }
  const Manifest& manifest = *batch.whole->manifest;
  for (std::size_t rank = 0; rank < second_bytes.size(); ++rank) {
    TableShape shape = manifest.shape;
    shape.rows = batch.layout == Layout::rows
                     ? std::ssize(batch.rows_of[rank])
                     : std::min(batch.rows, std::int64_t{most_owned} * manifest.max_tokens);
    second_bytes[rank] = in_words(sizeof(MessageHead) + entries.size() * kCheckBytes +
                                  shape.rows * kChoiceBytes + shape.bytes());
  }
}

StepMemory::StepMemory(const ShardedBatch& batch, int rank, int width, std::byte* base)
    : tile_stride(divide_up(tiles_for(width), kTileStrideUnit) * kTileStrideUnit) {
  constexpr std::size_t kAlignment = 16;
  BlockLayout block(base, kAlignment);
  const auto& [all_entries, first_bytes, second_bytes] = batch.messages;
  const std::size_t ranks = second_bytes.size();
  const std::size_t shard_rows = batch.layout == Layout::vocab ? batch.rows : 0;
  const Manifest none(0, 0);
  const Manifest& own = batch.own ? *batch.own->manifest : none;
  block.place(entries, all_entries.size());
  block.place(first_starts, ranks);
  block.place(second_starts, ranks);
  block.place(first_sent, first_bytes);
  block.place(first_received, ranks * first_bytes);
  block.place(second_sent, std::max(second_bytes[rank], sizeof(MessageHead)));
  block.place(second_received, std::reduce(second_bytes.begin(), second_bytes.end()));
  block.place(own_output, own.bytes());
  block.place(own_drafts, own.entries.size() * (own.max_tokens - 1));
  block.place(decisions, shard_rows);
  block.place(tile_max, shard_rows * tile_stride);
  bytes = block.bytes();
}

void StepMemory::upload(Backend& backend, const StepMessages& messages, std::uint64_t calls) const {
  // The first three arrays are filled in a copy on the host, and go in one upload.
  auto* start = reinterpret_cast<std::byte*>(entries);
  Bytes copy(first_sent - start);
  const auto in_copy = [&]<class T>(T* array) {
    return reinterpret_cast<T*>(copy.data() + (reinterpret_cast<std::byte*>(array) - start));
  };
  std::ranges::copy(messages.entries, in_copy(entries));
  const std::vector<std::size_t>& second = messages.second_bytes;
  for (std::size_t rank = 0; rank < second.size(); ++rank)
    in_copy(first_starts)[rank] = static_cast<std::int64_t>(rank * messages.first_bytes);
  std::exclusive_scan(second.begin(), second.end(), in_copy(second_starts), std::size_t{0});
  backend.upload(start, copy.data(), copy.size());

  const MessageHead head{calls, 0};
  if (messages.first_bytes > 0) backend.upload(first_sent, &head, sizeof head);
  backend.upload(second_sent, &head, sizeof head);
}

}  // namespace samedraw::dp
