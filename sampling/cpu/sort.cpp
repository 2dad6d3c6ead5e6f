#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "sampling/cpu/kernels.h"

namespace samedraw {

// Deals the keys into bins by value, and then sorts each bin. Keys come in order of id, and 16-bit
// logits have few values, so most bins are in order already.
void sort_keys(Key* keys, int count) {
  constexpr int kFewKeys = 64;
  constexpr int kMostKeys = 4096;
  constexpr int kBinBits = 9;
  if (count <= kFewKeys || count > kMostKeys)
    return std::sort(keys, keys + count, std::greater<>());
  std::array<Key, kMostKeys> copy;
  Key lowest = keys[0];
  Key highest = lowest;
  for (int i = 0; i < count; ++i) {
    copy[i] = keys[i];
    lowest = std::min(lowest, keys[i]);
    highest = std::max(highest, keys[i]);
  }
  const int shift = std::max(static_cast<int>(std::bit_width(highest - lowest)) - kBinBits, 0);
  const auto bin_of = [=](Key key) { return (highest - key) >> shift; };
  std::array<int, 1 << kBinBits> next{};
  for (int i = 0; i < count; ++i) ++next[bin_of(copy[i])];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int i = 0; i < count; ++i) keys[next[bin_of(copy[i])]++] = copy[i];
  Key* begin = keys;
  for (const int end : next) {
    if (!std::is_sorted(begin, keys + end, std::greater<>()))
      std::sort(begin, keys + end, std::greater<>());
    begin = keys + end;
  }
}

}  // namespace samedraw
