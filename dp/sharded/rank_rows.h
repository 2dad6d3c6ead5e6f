// How each rank comes by the rows that it samples, in each `Layout`.
#pragma once

#include "dp/group/round.h"
#include "samedraw/dp/sharded_runner.h"

namespace samedraw::dp {

using RowNumbers = std::vector<std::int64_t>;

// A copy of some rows of a checked matrix. The copy of an absent matrix is absent too.
class TakenRows {
 public:
  TakenRows() = default;
  TakenRows(Backend& backend, const IntMatrix& matrix, const RowNumbers& rows);

  [[nodiscard]] const IntMatrix& matrix() const { return matrix_; }

 private:
  Buffer buffer_;
  IntMatrix matrix_;
};

// Checks a rank's logits in `Layout::vocab`, and has the ranks agree on their width and dtype.
void check_slice(const Group& group, Round& round, const RankLogits& slice, int vocab_size);

// For `Layout::vocab`: one all-to-all turns each rank's columns of some rows into whole rows on the
// ranks that own them. Padding columns are not sent. The same all-to-all can carry a message of
// `message_bytes` from each rank to all, which saves a collective.
class VocabExchange {
 public:
  // Copies from `slice` what this rank will send. `rows_of[r]` are the rows that rank r gets.
  VocabExchange(Group& group, const RankLogits& slice, int vocab_size,
                std::span<const RowNumbers> rows_of, std::size_t message_bytes = 0);

  // This rank's whole rows, which `run` fills.
  [[nodiscard]] const Logits& logits() const { return whole_; }
  // Every rank calls this. `received` gets all ranks' messages, end to end.
  void run(const std::byte* message = nullptr, std::byte* received = nullptr);

 private:
  // The size of a rank's part of one row, without padding.
  [[nodiscard]] std::size_t row_bytes(int rank) const;

  Group& group_;
  std::int64_t columns_;
  std::size_t message_bytes_;
  Logits whole_;
  Buffer whole_memory_;
  Buffer packed_;
  std::vector<ByteSpan> sends_;
  std::size_t rows_moved_ = 0;
};

}  // namespace samedraw::dp
