// A checked step.
#pragma once

#include "runner/outputs/manifest.h"
#include "samedraw/runner.h"

namespace samedraw {

struct Batch {
  std::shared_ptr<const Manifest> manifest;
  // By entry.
  std::vector<int> slots;
  std::vector<std::uint64_t> serials;
  std::vector<TokenIds> host_drafts;  // or empty
  int max_device_drafts = 0;
  // Rows of requests that have logits processors.
  int processed_rows = 0;
  // Only for a proposal: the most drafts that may come before its rows.
  std::optional<int> earlier_drafts;
  // Whether it is part of another batch, which makes the room for its tokens.
  bool has_room = false;
  const void* owner = nullptr;
};

}  // namespace samedraw
