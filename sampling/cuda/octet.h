// Reads logits eight to a thread, in 16-byte loads, so that half a warp reads a tile. Fetching and
// decoding are separate steps, which lets a thread have several loads in flight.
#pragma once

#include <array>

#include "sampling/cuda/warp.h"
#include "sampling/row.h"

namespace samedraw::cuda {

inline constexpr int kOctet = 8;
inline constexpr int kTileLanes = kTileSize / kOctet;

using Octet = std::array<float, kOctet>;

// An octet as it is stored. The 16-bit types use only the first vector.
struct Fetched {
  uint4 first;
  uint4 second;
};

SAMEDRAW_DEVICE std::uint32_t minus_infinities(DType dtype) {
  if (dtype == DType::float32) return 0xff800000U;
  return dtype == DType::bfloat16 ? 0xff80ff80U : 0xfc00fc00U;
}

// The 16 bytes at `offset` in a row of `size` bytes, when they are unaligned or run past its end.
// What lies outside the row is never touched, and reads as `padding`.
SAMEDRAW_DEVICE uint4 fetch_skewed(const char* row, int offset, int size, std::uint32_t padding) {
  const auto skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(row + offset) % 16);
  std::array<std::uint32_t, 8> words{};
  if (offset >= skew && offset - skew + 32 <= size) {
    const auto* aligned = reinterpret_cast<const uint4*>(row + offset - skew);
    const uint4 a = __ldg(aligned);
    const uint4 b = __ldg(aligned + 1);
    words = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    // Shifts by 8, 4 and 2 bytes. A variable index would move the words out of registers.
    SAMEDRAW_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = (skew & 8) != 0 ? words[i + 2] : words[i];
    SAMEDRAW_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = (skew & 4) != 0 ? words[i + 1] : words[i];
    SAMEDRAW_UNROLL
    for (int i = 0; i < 4; ++i)
      words[i] = (skew & 2) != 0 ? words[i] >> 16 | words[i + 1] << 16 : words[i];
  } else {
    SAMEDRAW_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int at = offset + 2 * i;
      const int shift = i % 2 * 16;
      const std::uint32_t half = at < size ? __ldg(reinterpret_cast<const std::uint16_t*>(row + at))
                                           : padding >> shift & 0xffffU;
      words[i / 2] |= half << shift;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

SAMEDRAW_OUTLINE inline Fetched fetch_awkward(const void* data, DType dtype, int size, int id) {
  const auto vector = [&](int skipped) {
    return fetch_skewed(static_cast<const char*>(data), id * size_of(dtype) + skipped,
                        size * size_of(dtype), minus_infinities(dtype));
  };
  return {vector(0), dtype == DType::float32 ? vector(16) : uint4{}};
}

SAMEDRAW_DEVICE bool is_plain(const Row& row, int id) {
  return reinterpret_cast<std::uintptr_t>(row.data) % 16 == 0 && id + kOctet <= row.size;
}

// Starts to read from token `id`, a multiple of 8. It has no branch: one would make the thread wait
// here for the data. So awkward octets are left to `decode`.
SAMEDRAW_DEVICE Fetched fetch(const Row& row, int id) {
  const std::uint32_t none = minus_infinities(row.dtype);
  Fetched fetched{{none, none, none, none}, {none, none, none, none}};
  const auto* vectors = static_cast<const uint4*>(row.data);
  const bool wide = row.dtype == DType::float32;
  const unsigned first = static_cast<unsigned>(id) >> (wide ? 2 : 3);
  if (is_plain(row, id)) fetched.first = __ldg(vectors + first);
  if (is_plain(row, id) && wide) fetched.second = __ldg(vectors + first + 1);
  return fetched;
}

// The caller's values, with NaN and -0 still there, and -inf past the row's end.
SAMEDRAW_DEVICE Octet decode(const Row& row, int id, Fetched fetched) {
  const DType dtype = row.dtype;
  if (id < row.size && !is_plain(row, id)) fetched = fetch_awkward(row.data, dtype, row.size, id);
  const auto& [a, b] = fetched;
  const std::array<std::uint32_t, 8> words = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  const auto half = [&](int i) { return static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16); };
  Octet x;
  if (dtype == DType::bfloat16) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) x[i] = from_bfloat16(half(i));
  } else if (dtype == DType::float16) {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) x[i] = from_float16(half(i));
  } else {
    SAMEDRAW_UNROLL
    for (int i = 0; i < kOctet; ++i) x[i] = bits_as<float>(words[i]);
  }
  return x;
}

// The largest clean value of a tile, whose octets the lanes of half a warp hold.
SAMEDRAW_DEVICE float tile_maximum(const Octet& x) {
  float highest = -kInfinity;
  SAMEDRAW_UNROLL
  for (int i = 0; i < kOctet; ++i) highest = greater(highest, x[i]);  // passes over NaN
  SAMEDRAW_UNROLL
  for (int flip = 1; flip < kTileLanes; flip *= 2) {
    highest = greater(highest, __shfl_xor_sync(kAllLanes, highest, flip));
  }
  return clean(highest);
}

}  // namespace samedraw::cuda
