#include "runner/requests/penalty_counts.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "sampling/rules/tracking.h"

namespace samedraw {
namespace {

using SortKey = std::uint32_t;

// Sorts by token, the low digit first. Two digits cover any vocabulary.
void radix_sort(std::span<SortKey> keys, SortKey* spare, int vocab_size) {
  const int bits =
      (static_cast<int>(std::bit_width(static_cast<unsigned>(vocab_size - 1))) + 1) / 2;
  const std::size_t digits = std::size_t{1} << bits;
  const auto low = [=](SortKey key) { return key & (digits - 1); };
  const auto high = [=](SortKey key) { return key >> bits; };
  std::vector<std::uint32_t> starts(2 * digits);
  std::uint32_t* by_low = starts.data();
  std::uint32_t* by_high = by_low + digits;
  for (const SortKey key : keys) {
    ++by_low[low(key)];
    ++by_high[high(key)];
  }
  std::exclusive_scan(by_low, by_low + digits, by_low, 0U);
  std::exclusive_scan(by_high, by_high + digits, by_high, 0U);
  for (const SortKey key : keys) spare[by_low[low(key)]++] = key;
  for (const SortKey key : std::span(spare, keys.size())) keys[by_high[high(key)]++] = key;
}

}  // namespace

int count_by_sorting(const Slot& slot, int length, int vocab_size) {
  const History history = slot.history;
  const int first = first_counted(slot, length);
  const std::size_t most = length - first;
  const auto keys = std::make_unique_for_overwrite<SortKey[]>(2 * most);
  std::size_t size = 0;
  for (int i = first; i < length; ++i) {
    const std::int32_t token = history.tokens[i];
    if (token >= 0) keys[size++] = token;
  }
  radix_sort({keys.get(), size}, keys.get() + most, vocab_size);

  // No branch, since whether a token repeats the one before cannot be predicted.
  int last = -1;
  int previous = -1;
  int count = 0;
  for (const SortKey key : std::span(keys.get(), size)) {
    const auto token = static_cast<int>(key);
    const auto is_new = static_cast<int>(token != std::exchange(previous, token));
    last += is_new;
    count = (count & (is_new - 1)) + 1;
    history.counted_ids[last] = token;
    history.counts[last] = count;
  }
  return last + 1;
}

}  // namespace samedraw
