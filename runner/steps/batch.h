// A step that has been checked and laid out, and that can be run any number of times.
#pragma once

#include "runner/outputs/manifest.h"
#include "samedraw/runner.h"

namespace samedraw {

class Stepper;

struct Batch {
  const Stepper* owner = nullptr;  // which alone can run it
  std::shared_ptr<const Manifest> manifest;
  // These three have an element for each entry of `req_ids`.
  std::vector<int> slots;              // -1 for an idle row
  std::vector<std::uint64_t> serials;  // to notice that a slot now has another request
  std::vector<TokenIds> host_drafts;   // empty unless the drafts came as lists
  // The most drafts that one request reads from `RunOptions::draft_token_ids`.
  int max_device_drafts = 0;
  // How many rows belong to requests that have logits processors.
  int processed_rows = 0;
  // Set only for a proposal: the most drafts that may come before its rows.
  std::optional<int> earlier_drafts;
  // Whether it is part of another batch, which has made room in the histories for its tokens.
  bool is_part = false;
};

}  // namespace samedraw
