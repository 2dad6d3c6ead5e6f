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

// An output with an entry for each of `picks`, whose table has at least `columns` columns. If the
// host can read the sources, the room that kept sets and prompt scores did not use is left out.
Output assemble(const std::shared_ptr<Backend>& backend, int vocab_size,
                std::span<const EntryRef> picks, int columns);

// The size of an assembled output, which is one block: first what the manifest describes, then each
// request's prompt scores in turn.
std::size_t block_bytes(const Manifest& manifest);

}  // namespace samedraw
