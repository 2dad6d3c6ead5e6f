// Makes an output from entries of others, on their device and without waiting for it. The
// copies are ordered after the sources' steps, whichever streams those are on.
#pragma once

#include <span>

#include "runner/outputs/manifest.h"
#include "samedraw/output.h"

namespace samedraw {

// An entry of an output, or with a null `from`, an idle row.
struct EntryRef {
  const Output* from = nullptr;
  std::size_t entry = 0;
};

// Every entry of `output`, in order.
std::vector<EntryRef> all_of(const Output& output);

// The logprobs tensors get at least `columns` columns. The result's memory is one block of
// `block_bytes`: what its manifest describes, then each request's prompt scores in turn. Where the
// host can read the sources, the room that kept sets and prompt scores did not use is left out.
Output assemble(const std::shared_ptr<Backend>& backend, int vocab_size,
                std::span<const EntryRef> picks, int columns);

std::size_t block_bytes(const Manifest& manifest);

}  // namespace samedraw
