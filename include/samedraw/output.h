// A step's results where they were computed: one block of device memory, and what it holds.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "samedraw/backend.h"
#include "samedraw/lists.h"

namespace samedraw {

// The logprobs of given tokens, a row each: what `score` returns, or a prompt's scores.
struct Scores {
  std::shared_ptr<Backend> backend;
  Buffer buffer;
  int vocab_size = 0;
  ReportOptions report;  // what was asked for
  TableShape shape;

  [[nodiscard]] Table table() const { return shape.at(buffer.get()); }
  // Empty for a row that was not scored. Waits for the device to reach `ready`.
  [[nodiscard]] std::vector<std::optional<TokenLogprobs>> tolists(const Event& ready = {}) const;
};

// Defined inside the library.
struct Manifest;
struct PaddedCopy;
std::shared_ptr<PaddedCopy> padded_copy_for(const Manifest* manifest);

// Copies of an `Output` share its memory. A later step writes that memory only if it is given the
// output as `out`.
struct Output {
  std::shared_ptr<Backend> backend;
  Buffer buffer;
  std::shared_ptr<const Manifest> manifest;
  // The event after which the device has written all results. Null if that is not known, as when a
  // graph writes them.
  Event ready = {};
  // Set if a captured graph writes this output. It is how many drafts of each request the graph can
  // read from `RunOptions::draft_token_ids`.
  std::optional<std::int64_t> captured_drafts = {};
  // Holds the copy that `table` builds. Null if it needs none.
  std::shared_ptr<PaddedCopy> padded_copy = padded_copy_for(manifest.get());

  [[nodiscard]] Outcomes outcomes() const;
  // The sizes of the arrays of `stored_table`.
  [[nodiscard]] const TableShape& shape() const;
  // The results by row, with every request's top n in `ids` and `values`. If a top n was stored
  // flat (see `PrepareOptions::flat_top_n`), this builds a padded copy, and waits for the device.
  [[nodiscard]] Table table() const;
  // The table as the step wrote it, where such a top n is in the flat arrays.
  [[nodiscard]] Table stored_table() const;
  // A copy with the tokens, the ranks and every top n in its table, and no other results. It is
  // made on the cudaStream_t `stream` with no wait.
  [[nodiscard]] Output padded(void* stream = nullptr) const;
  // Waits for the device to write this output, and not for later steps.
  [[nodiscard]] Lists tolists() const;
  // The kept sets alone, by row of logits. It waits as `tolists` does.
  [[nodiscard]] KeptLists kept_lists() const;
  // Copies the results to `memory`, which then holds them. This uses the backend.
  void move_to(Buffer memory);
  // The same output, whose reads also wait for the work queued so far on the cudaStream_t `stream`.
  // Use it after replaying a graph on a stream that the runner was never given.
  [[nodiscard]] Output as_of(void* stream) const;

  // To be called once the backend has queued all that writes the buffer.
  void record_ready() noexcept;
  // Work that reads the results on the device goes between these two. `begin_read` orders `reader`
  // after the step. `end_read` keeps the memory from being reused or overwritten before `done`.
  void begin_read(Backend& reader) const;
  void end_read(const Event& done) const noexcept;
};

// An output as bytes, which later releases can read too. Waits for the device.
Bytes to_bytes(const Output& output);
// Reads what `to_bytes` wrote, into an output on the CPU.
Output from_bytes(ByteSpan bytes);

}  // namespace samedraw
