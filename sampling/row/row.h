// One row of logits: the caller's values, under an overlay of edits.
#pragma once

#include <cstdint>

#include "samedraw/logits.h"
#include "sampling/row/order.h"

namespace samedraw {

// Passes over a row skip the tiles whose maximum rules them out. No result depends on the size.
inline constexpr int kTileSize = 128;
inline constexpr int kTileWords = kTileSize / 32;

// For a count that is not negative, which spares the division its sign correction.
SAMEDRAW_INLINE int divide_up(int count, unsigned each) {
  SAMEDRAW_CHECK(count >= 0, "only a count is divided up");
  return static_cast<int>((static_cast<unsigned>(count) + each - 1) / each);
}

SAMEDRAW_INLINE int tiles_for(int vocab_size) { return divide_up(vocab_size, kTileSize); }
SAMEDRAW_INLINE int words_for(int vocab_size) { return divide_up(vocab_size, 32); }

SAMEDRAW_INLINE float from_bfloat16(std::uint16_t bits) {
  return bits_as<float>(std::uint32_t{bits} << 16);
}

SAMEDRAW_INLINE float from_float16(std::uint16_t bits) {
#if defined(__CUDA_ARCH__)
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  const std::uint32_t shifted = (bits & 0x7fffU) << 13;
  const float magnitude = shifted >= 0x7c00U << 13 ? bits_as<float>(shifted | 0x7f800000U)
                                                   : bits_as<float>(shifted) * 0x1p112F;
  return bits_as<float>(bits_as<std::uint32_t>(magnitude) | (bits & 0x8000U) << 16);
#endif
}

// NaN becomes -inf, and -0 becomes 0.
SAMEDRAW_INLINE float clean(float x) { return x > -kInfinity ? x + 0.0F : -kInfinity; }

SAMEDRAW_INLINE std::uint32_t bit_of(int id) { return 1U << (id & 31); }

// A choice with no branch, so that a loop around it can use vectors.
SAMEDRAW_INLINE float choose_by(std::uint32_t bit, float if_set, float otherwise) {
  const std::uint32_t mask = 0U - bit;
  return bits_as<float>((bits_as<std::uint32_t>(if_set) & mask) |
                        (bits_as<std::uint32_t>(otherwise) & ~mask));
}

// Divides a positive logit, and multiplies any other. It never divides 0, which is slow on a GPU.
SAMEDRAW_INLINE float with_repetition_penalty(float x, float penalty) {
  const std::uint32_t positive = x > 0 ? 1 : 0;
  return choose_by(positive, choose_by(positive, x, 1) / penalty, x * penalty);
}

struct Row {
  const void* data;
  DType dtype;
  int size;
  // The largest `at` of each tile.
  const float* tile_max = nullptr;
  // Bitmaps, null or padded to whole tiles. A token reads -inf without its `allowed` bit, and
  // otherwise `edited[id]` with its `touched` bit. The rest of `edited` is never read.
  const std::uint32_t* allowed = nullptr;
  const std::uint32_t* touched = nullptr;
  const float* edited = nullptr;
  // Any other token with its bit in this one reads with the repetition penalty. So a long prompt
  // costs only the passes that open its tokens' tiles.
  const std::uint32_t* repeated = nullptr;
  float repetition = 1;

  [[nodiscard]] SAMEDRAW_INLINE bool is_edited() const {
    return (allowed != nullptr) | (touched != nullptr) | (repeated != nullptr);
  }
  [[nodiscard]] SAMEDRAW_INLINE int tiles() const { return tiles_for(size); }

  // The caller's value, NaN included.
  [[nodiscard]] SAMEDRAW_INLINE float stored(int id) const { return decode(stored_bits(id)); }

  // The same in two steps, which lets a GPU start several loads before it waits for one.
  [[nodiscard]] SAMEDRAW_INLINE std::uint32_t stored_bits(int id) const {
    if (dtype != DType::float32) return static_cast<const std::uint16_t*>(data)[id];
    return bits_as<std::uint32_t>(static_cast<const float*>(data)[id]);
  }
  [[nodiscard]] SAMEDRAW_INLINE float decode(std::uint32_t bits) const {
    if (dtype == DType::float32) return bits_as<float>(bits);
    const auto half = static_cast<std::uint16_t>(bits);
    return dtype == DType::bfloat16 ? from_bfloat16(half) : from_float16(half);
  }

  [[nodiscard]] SAMEDRAW_INLINE float at(int id) const {
    SAMEDRAW_CHECK(id >= 0 && id < size, "a token is inside its row");
    if (!is_edited()) return clean(stored(id));
    if (allowed != nullptr && (allowed[id >> 5] & bit_of(id)) == 0) return -kInfinity;
    if (touched != nullptr && (touched[id >> 5] & bit_of(id)) != 0) return edited[id];
    return untouched(id, stored(id));
  }

  // What a token with this `stored` value reads, unless it is banned or touched.
  [[nodiscard]] SAMEDRAW_INLINE float untouched(int id, float stored) const {
    const bool repeats = repeated != nullptr && (repeated[id >> 5] & bit_of(id)) != 0;
    return clean(repeats ? with_repetition_penalty(stored, repetition) : stored);
  }

  [[nodiscard]] SAMEDRAW_INLINE Key key(int id) const { return make_key(at(id), id); }
};

}  // namespace samedraw
