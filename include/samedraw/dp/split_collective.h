// What the collectives over torch's process groups share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "samedraw/dp/collective.h"

namespace samedraw::dp {

// For a transport whose all-to-all takes one array to send and one to fill, each with the sizes
// that split it among the ranks.
class SplitCollective : public Collective {
 public:
  void all_to_all(const Transfer& transfer) final {
    const std::span<const std::size_t> bytes = transfer.received_bytes;
    Split split{runs_of(transfer.sends), {}, {}, {bytes.begin(), bytes.end()}, transfer.sends};
    for (const ByteSpan piece : transfer.sends) split.sent_bytes.push_back(std::ssize(piece));
    std::vector<std::int64_t>& room = split.received_bytes;
    if (!transfer.sizes_unchecked || !is_gloo()) {
      split.received = {transfer.received, sum_of(room)};
      return exchange(split);
    }
    // Gloo accepts a message that is shorter than its buffer, but a longer one ends the process. So
    // each message gets spare room. Those pages are never touched while the ranks agree.
    constexpr std::int64_t kSpareBytes = std::int64_t{64} << 20;
    for (int from = 0; from < size(); ++from)
      room[from] += from == rank() ? 0 : kSpareBytes / size();
    const std::size_t total = sum_of(room);
    if (roomy_bytes_ < total) {
      roomy_.reset(new std::byte[total + total / 8]);
      roomy_bytes_ = total + total / 8;
    }
    split.received = {roomy_.get(), total};
    exchange(split);
    const std::byte* next = roomy_.get();
    std::byte* to = transfer.received;
    for (int from = 0; from < size(); next += room[from++]) to = std::copy_n(next, bytes[from], to);
  }

 protected:
  struct Split {
    // The array to send, in one or more runs of memory that must be joined.
    std::vector<ByteSpan> sent;
    std::vector<std::int64_t> sent_bytes;
    std::span<std::byte> received;
    std::vector<std::int64_t> received_bytes;
    // The same bytes as `sent`, by rank. NCCL takes these as they are, which saves joining them.
    std::span<const ByteSpan> sent_pieces;

    [[nodiscard]] std::vector<ByteSpan> received_pieces() const {
      std::vector<ByteSpan> pieces;
      const std::byte* next = received.data();
      for (const std::int64_t size : received_bytes) {
        pieces.emplace_back(next, static_cast<std::size_t>(size));
        next += size;
      }
      return pieces;
    }
  };

  // Whether the memory is the host's, and Gloo carries it.
  [[nodiscard]] virtual bool is_gloo() const = 0;
  virtual void exchange(const Split& split) = 0;

 private:
  static std::size_t sum_of(const std::vector<std::int64_t>& sizes) {
    return static_cast<std::size_t>(std::reduce(sizes.begin(), sizes.end()));
  }

  static std::vector<ByteSpan> runs_of(std::span<const ByteSpan> pieces) {
    std::vector<ByteSpan> runs(1);
    for (const ByteSpan piece : pieces) {
      ByteSpan& last = runs.back();
      if (last.empty()) {
        last = piece;
      } else if (last.data() + last.size() == piece.data()) {
        last = {last.data(), last.size() + piece.size()};
      } else if (!piece.empty()) {
        runs.push_back(piece);
      }
    }
    return runs;
  }

  std::unique_ptr<std::byte[]> roomy_;  // NOLINT(modernize-avoid-c-arrays): a vector would touch it
  std::size_t roomy_bytes_ = 0;
};

}  // namespace samedraw::dp
