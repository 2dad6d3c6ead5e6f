// Seeded rows of logits in awkward shapes, for tests of what reads a `Row`.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "sampling/row/row.h"
#include "sampling/support/refuse.h"

namespace samedraw {

enum class Shape : std::uint8_t {
  peaked,
  flat,
  tied,
  constant,
  rising,
  negative,
  masked,
  any_bits
};
inline constexpr std::array kShapes = {Shape::peaked,   Shape::flat,    Shape::tied,
                                       Shape::constant, Shape::rising,  Shape::negative,
                                       Shape::masked,   Shape::any_bits};
inline constexpr std::array kDTypes = {DType::float32, DType::bfloat16, DType::float16};

// The standard distributions differ between libraries, so this has its own.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}
  std::uint32_t bits() { return static_cast<std::uint32_t>(engine_()); }
  int below(int n) { return static_cast<int>(engine_() % n); }
  // In (0, 1).
  double unit() { return (static_cast<double>(engine_() >> 12) + 0.5) * 0x1p-52; }

 private:
  std::mt19937_64 engine_;
};

class TestRow {
 public:
  // The values start `seed % 4` elements into their memory, and end where it ends.
  TestRow(Shape shape, DType dtype, int size, int seed)
      : random_(seed),
        name_(concat("shape ", static_cast<int>(shape), ", dtype ", static_cast<int>(dtype),
                     ", size ", size, ", seed ", seed)) {
    const std::size_t width = size_of(dtype);
    bytes_.resize((seed % 4 + size) * width);
    std::byte* data = bytes_.data() + seed % 4 * width;
    for (int id = 0; id < size; ++id) {
      const std::uint32_t bits =
          shape == Shape::any_bits ? random_.bits() : encode(value(shape, id), dtype);
      std::memcpy(data + id * width, &bits, width);
    }
    row_ = {data, dtype, size};
    find_maxima();
  }
  TestRow(const TestRow&) = delete;

  // Edits and masks some tokens, and leaves some tiles whole and some empty.
  void edit() {
    const int words = row_.tiles() * kTileWords;
    allowed_.assign(words, ~0U);
    touched_.assign(words, 0);
    edited_.assign(row_.size, 1e30F);
    for (int id = 0; id < row_.size; ++id) {
      const int kind = (id / kTileSize + row_.size) % 5;
      if ((kind == 1 || kind == 3) && random_.below(3) == 0) allowed_[id / 32] &= ~bit_of(id);
      if (kind == 4) allowed_[id / 32] = 0;
      if (kind < 2 && random_.below(16) == 0) {
        touched_[id / 32] |= bit_of(id);
        edited_[id] = row_.at(random_.below(row_.size));
      }
    }
    row_.allowed = allowed_.data();
    row_.touched = touched_.data();
    row_.edited = edited_.data();
    name_ += ", edited";
    find_maxima();
  }

  // Gives a repetition penalty to none, a few, half or all of each tile's tokens.
  void repeat(float penalty) {
    repeated_.assign(row_.tiles() * kTileWords, 0);
    for (int id = 0; id < row_.size; ++id) {
      constexpr std::array kOneIn = {2, 1 << 30, 32, 1};
      if (random_.below(kOneIn[(id / kTileSize + row_.size) % kOneIn.size()]) == 0)
        repeated_[id / 32] |= bit_of(id);
    }
    row_.repeated = repeated_.data();
    row_.repetition = penalty;
    name_ += concat(", repeated at ", penalty);
    find_maxima();
  }

  [[nodiscard]] const Row& row() const { return row_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  // The keys of the tokens that are not at -inf, in order.
  [[nodiscard]] std::vector<Key> sorted() const {
    std::vector<Key> keys;
    for (int id = 0; id < row_.size; ++id) {
      if (row_.at(id) > -kInfinity) keys.push_back(row_.key(id));
    }
    std::sort(keys.begin(), keys.end(), std::greater<>());
    return keys;
  }

 private:
  float value(Shape shape, int id) {
    constexpr std::array kOdd = {-kInfinity, -kInfinity, NAN, -NAN, -0.0F};
    const auto u = static_cast<float>(random_.unit());
    switch (shape) {
      case Shape::peaked:
        return -2 * std::log(u) - 5;
      case Shape::flat:
        return u - 0.5F;
      case Shape::tied:
        return std::floor(4 * u) - 2;
      case Shape::constant:
        return 3;
      case Shape::rising:
        return static_cast<float>(id) / 1024;
      case Shape::negative:
        return -1 - 60 * u;
      default:
        return random_.below(4) == 0 ? 8 * u - 6 : kOdd[random_.below(kOdd.size())];
    }
  }

  // Truncates, and takes what is too small for fp16 to zero.
  static std::uint32_t encode(float x, DType dtype) {
    const auto bits = bits_as<std::uint32_t>(x);
    if (dtype != DType::float16) return dtype == DType::float32 ? bits : bits >> 16;
    const int exponent = std::clamp(static_cast<int>(bits >> 23 & 0xff) - 112, 0, 31);
    return (bits >> 16 & 0x8000) | (exponent == 0 ? 0 : exponent << 10 | (bits >> 13 & 0x3ff));
  }

  // The padding is what the vector passes may read, and must not use.
  void find_maxima() {
    maxima_.assign(row_.tiles(), -kInfinity);
    maxima_.resize(row_.tiles() + 64, kInfinity);
    for (int id = 0; id < row_.size; ++id) {
      maxima_[id / kTileSize] = std::max(maxima_[id / kTileSize], row_.at(id));
    }
    row_.tile_max = maxima_.data();
  }

  Random random_;
  std::string name_;
  std::vector<std::byte> bytes_;
  std::vector<float> maxima_;
  std::vector<std::uint32_t> allowed_;
  std::vector<std::uint32_t> touched_;
  std::vector<std::uint32_t> repeated_;
  std::vector<float> edited_;
  Row row_{};
};

}  // namespace samedraw
