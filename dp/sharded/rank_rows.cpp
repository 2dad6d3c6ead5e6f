#include "dp/sharded/rank_rows.h"

#include <algorithm>

#include "dp/group/channel.h"
#include "runner/checks.h"

namespace samedraw::dp {
namespace {

constexpr std::array<const char*, 3> kDTypeNames = {"float32", "bfloat16", "float16"};

Copy one_row(std::byte* to, const void* from, std::size_t bytes) {
  return {to, bytes, from, bytes, bytes, 1};
}

}  // namespace

TakenRows::TakenRows(Backend& backend, const IntMatrix& matrix, const RowNumbers& rows) {
  if (matrix.data == nullptr || rows.empty()) return;
  const std::size_t bytes = 4 * matrix.columns;
  buffer_ = backend.allocate(bytes * rows.size());
  matrix_ = {as<std::int32_t>(buffer_), std::ssize(rows), matrix.columns, matrix.columns};
  std::vector<Copy> copies(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    copies[i] = one_row(buffer_.get() + i * bytes, matrix.row(rows[i]), bytes);
  }
  backend.copy_all(copies);
}

void check_slice(const Group& group, Round& round, const RankLogits& slice, int vocab_size) {
  check_range("the number of columns of logits", slice.columns, 0, INT32_MAX);
  if (slice.columns * group.size() < vocab_size) {
    refuse("logits has ", slice.columns, " columns on each of ", group.size(),
           " ranks, but vocab_size is ", vocab_size);
  }
  check_logits(slice, static_cast<int>(slice.columns));
  round.agree("the number of columns of logits", slice.columns);
  round.agree("the dtype of logits", kDTypeNames.at(static_cast<std::size_t>(slice.dtype)));
}

VocabExchange::VocabExchange(Group& group, const RankLogits& slice, int vocab_size,
                             std::span<const RowNumbers> rows_of, std::size_t message_bytes)
    : group_(group),
      columns_(slice.columns),
      message_bytes_(message_bytes),
      whole_{nullptr, slice.dtype, std::ssize(rows_of[group.rank()]), vocab_size} {
  Backend& backend = *group.backend();
  whole_memory_ = backend.allocate(whole_.rows * vocab_size * size_of(slice.dtype));
  whole_.data = whole_memory_.get();
  for (const RowNumbers& rows : rows_of) rows_moved_ += rows.size();
  const std::size_t bytes = row_bytes(group.rank());
  packed_ = backend.allocate(rows_of.size() * message_bytes + rows_moved_ * bytes);
  std::vector<Copy> copies;
  std::byte* next = packed_.get();
  for (const RowNumbers& rows : rows_of) {
    sends_.emplace_back(next, message_bytes + rows.size() * bytes);
    next += message_bytes;
    for (const std::int64_t row : rows)
      copies.push_back(one_row(std::exchange(next, next + bytes), slice.row(row), bytes));
  }
  if (bytes > 0) backend.copy_all(copies);
}

std::size_t VocabExchange::row_bytes(int rank) const {
  const std::int64_t vocab_size = whole_.stride;
  return std::clamp<std::int64_t>(vocab_size - rank * columns_, 0, columns_) *
         size_of(whole_.dtype);
}

void VocabExchange::run(const std::byte* message, std::byte* received) {
  if (rows_moved_ == 0 && message_bytes_ == 0) return;
  Backend& backend = *group_.backend();
  const auto rows = static_cast<std::size_t>(whole_.rows);
  std::vector<Copy> copies;
  std::vector<std::size_t> received_bytes(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank) {
    copies.push_back(one_row(const_cast<std::byte*>(sends_[rank].data()), message, message_bytes_));
    received_bytes[rank] = message_bytes_ + rows * row_bytes(rank);
  }
  backend.copy_all(copies);
  const Buffer arrived = group_.channel().all_to_all(sends_, received_bytes);
  packed_.reset();

  copies.clear();
  const std::size_t pitch = whole_.stride * size_of(whole_.dtype);
  const std::byte* from = arrived.get();
  std::byte* column = whole_memory_.get();
  for (int rank = 0; rank < group_.size(); from += received_bytes[rank++]) {
    copies.push_back(one_row(received + rank * message_bytes_, from, message_bytes_));
    if (rows == 0) continue;
    const std::size_t bytes = row_bytes(rank);
    copies.push_back({column, pitch, from + message_bytes_, bytes, bytes, rows});
    column += bytes;
  }
  backend.copy_all(copies);
}

}  // namespace samedraw::dp
