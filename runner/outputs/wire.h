// Numbers and strings as bytes, for what leaves the process. Reading checks every size first.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "samedraw/device.h"
#include "sampling/support/refuse.h"

namespace samedraw {

static_assert(std::endian::native == std::endian::little, "arrays travel as they lie in memory");

class Writer {
 public:
  // Seven bits a byte, lowest first.
  void number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<std::byte>(value | 0x80));
    bytes_.push_back(static_cast<std::byte>(value));
  }

  void raw(ByteSpan bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }

  template <class T>
  void fixed(const T& value) {
    raw(std::as_bytes(std::span(&value, 1)));
  }

  template <class T>
  void array(std::span<const T> values) {
    number(values.size());
    raw(std::as_bytes(values));
  }

  void text(std::string_view value) { array<char>(value); }

  [[nodiscard]] const Bytes& bytes() const& { return bytes_; }
  [[nodiscard]] Bytes bytes() && { return std::move(bytes_); }

 private:
  Bytes bytes_;
};

// Throws CorruptDataError for bytes that a `Writer` would not have given.
class Reader {
 public:
  // `subject` names the bytes in errors, and must outlive the reader.
  Reader(ByteSpan bytes, std::string_view subject) : rest_(bytes), subject_(subject) {}

  template <class T>
  T number(const char* name, T least, T most) {
    std::uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      if (shift > 56) reject(name, " is too long a number");
      const auto byte = fixed<std::uint8_t>();
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    if (value < static_cast<std::uint64_t>(least) || value > static_cast<std::uint64_t>(most)) {
      reject(name, " is ", value, ", which is outside [", least, ", ", most, "]");
    }
    return static_cast<T>(value);
  }

  bool flag(const char* name) { return number(name, 0, 1) == 1; }

  // The length of a list whose items take at least `item_bytes` each.
  std::size_t count(const char* name, std::size_t item_bytes = 1) {
    return number<std::size_t>(name, 0, rest_.size() / item_bytes);
  }

  ByteSpan raw(std::size_t size) {
    if (size > rest_.size()) reject("it ends ", size - rest_.size(), " bytes early");
    const ByteSpan taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  template <class T>
  T fixed() {
    T value;
    std::memcpy(&value, raw(sizeof value).data(), sizeof value);
    return value;
  }

  template <class T>
  std::vector<T> array(const char* name) {
    const ByteSpan bytes = raw(count(name, sizeof(T)) * sizeof(T));
    std::vector<T> values(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  std::string_view text(const char* name) {
    const ByteSpan bytes = raw(count(name));
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  [[nodiscard]] ByteSpan rest() const { return rest_; }

  void finish() const {
    if (!rest_.empty()) reject("it has ", rest_.size(), " bytes too many");
  }

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    refuse<CorruptDataError>(subject_, " is damaged: ", parts...);
  }

 private:
  ByteSpan rest_;
  std::string_view subject_;
};

}  // namespace samedraw
