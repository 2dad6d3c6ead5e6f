// Where everything is in a sharded step's two messages. Every rank keeps every request, so each
// works this out from the parameters alone.
#pragma once

#include <vector>

#include "samedraw/backend.h"
#include "sampling/jobs/shard_job.h"

namespace samedraw::dp {

class ShardedBatch;

struct StepMessages {
  StepMessages() = default;
  // `plans` are by entry.
  StepMessages(const ShardedBatch& batch, std::span<const ShardPlan> plans);

  // Grows the messages to fit any batch of this shape in which no rank owns more than `most_owned`
  // requests. A graph needs that, since its transfers have fixed sizes.
  void make_room_for_any(const ShardedBatch& batch, int most_owned);

  std::vector<ShardEntry> entries;
  // The size of each message, or 0 if it is not sent. The second's depends on the rank that sends
  // it.
  std::size_t first_bytes = 0;
  std::vector<std::size_t> second_bytes;
};

// The device memory of a sharded step, in one block.
struct StepMemory {
  // Uploaded together.
  ShardEntry* entries;
  std::int64_t* first_starts;
  std::int64_t* second_starts;

  std::byte* first_sent;
  std::byte* first_received;
  std::byte* second_sent;
  std::byte* second_received;
  std::byte* own_output;
  std::int32_t* own_drafts;
  Decision* decisions;
  float* tile_max;
  int tile_stride;
  std::size_t bytes;

  // With a null `base` it only works out `bytes`. This rank's shard has at most `width` columns.
  StepMemory(const ShardedBatch& batch, int rank, int width, std::byte* base);

  // Uploads the entries, where each rank's messages start, and the heads of this rank's messages.
  void upload(Backend& backend, const StepMessages& messages, std::uint64_t calls) const;
};

}  // namespace samedraw::dp
