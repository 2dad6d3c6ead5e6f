// What the fuzz targets share: values from a fuzzer's bytes, and a check that stops the run.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <span>

namespace samedraw::fuzz {

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::cerr << "Broken promise: " << what << '\n';
  std::abort();
}

// Gives zeros once the bytes run out.
class Input {
 public:
  Input(const std::uint8_t* data, std::size_t size) : rest_(data, size) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  // Any bit pattern of a number.
  template <class T>
  T bits() {
    T value{};
    const std::size_t size = std::min(sizeof value, rest_.size());
    if (size > 0) std::memcpy(&value, rest_.data(), size);
    rest_ = rest_.subspan(size);
    return value;
  }

  // For an n of at most 2^16.
  int below(int n) { return (n <= 256 ? bits<std::uint8_t>() : bits<std::uint16_t>()) % n; }
  bool one_in(int n) { return below(n) == n - 1; }

  template <class T, std::size_t N>
  T pick(const std::array<T, N>& choices) {
    return choices[below(N)];
  }

 private:
  std::span<const std::uint8_t> rest_;
};

}  // namespace samedraw::fuzz
