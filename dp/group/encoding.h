// Values as bytes, for ranks of the same version: numbers, strings, containers, optionals and the
// structs of `for_each_member`. Unlike a saved output's, this form may change in any release.
#pragma once

#include <concepts>
#include <ranges>

#include "runner/outputs/wire.h"
#include "samedraw/dp/merged_batch.h"

namespace samedraw::dp {

// Types that travel as they lie in memory, and arrays of them. A bool does not, since only 0 and 1
// may be read into one.
template <class T>
concept Plain = (std::is_arithmetic_v<T> || std::is_enum_v<T> || std::same_as<T, Seed>) &&
                !std::same_as<T, bool>;
template <class T>
concept PlainArray = std::ranges::contiguous_range<T> && Plain<typename T::value_type>;

// Calls visit(name for errors, member) for each member of a struct, which may be const. Writing and
// reading both follow it. A struct of dp/ can list its members in a static function of this name.
template <class T, class F>
void for_each_member(const char* name, T& value, F visit) {
  using Type = std::remove_const_t<T>;
  const auto visit_all = [&](auto&... members) { (visit(name, members), ...); };
  if constexpr (std::same_as<Type, SamplingParams>) {
    for_each_field([&](const Field& field, auto member) { visit(field.name, value.*member); });
    visit("completion_index", value.completion_index);
  } else if constexpr (std::same_as<Type, ThinkingParams>) {
    for_each_thinking_field([&](const char* field, auto member) { visit(field, value.*member); });
  } else if constexpr (requires { Type::for_each_member(value, visit); }) {
    Type::for_each_member(value, visit);
  } else if constexpr (std::same_as<Type, NewRequest> || std::same_as<Type, RepetitionDetection>) {
    auto& [first, second, third, fourth] = value;  // A further member fails to compile here.
    visit_all(first, second, third, fourth);
  } else {  // a pair, or any other struct of two members
    auto& [first, second] = value;
    visit_all(first, second);
  }
}

// Of logits processors it writes only how many there are, and `read_value` refuses any.
template <class T>
void write_value(Writer& writer, const T& value) {
  if constexpr (Plain<T> || std::same_as<T, bool>) {
    writer.fixed(value);
  } else if constexpr (PlainArray<T>) {
    writer.array<typename T::value_type>(value);
  } else if constexpr (requires { value.size(); }) {
    writer.number(value.size());
    for (const auto& item : value) write_value(writer, item);
  } else if constexpr (requires { value.has_value(); }) {
    write_value(writer, value.has_value());
    if (value) write_value(writer, *value);
  } else if constexpr (!std::same_as<T, LogitsProcessor>) {
    for_each_member("", value,
                    [&](const char* /*name*/, const auto& member) { write_value(writer, member); });
  }
}

template <class T>
void read_value(Reader& reader, const char* name, T& value) {
  if constexpr (Plain<T>) {
    value = reader.fixed<T>();
  } else if constexpr (std::same_as<T, bool>) {
    value = reader.flag(name);
  } else if constexpr (std::same_as<T, std::string>) {
    value = reader.text(name);
  } else if constexpr (PlainArray<T>) {
    value = reader.array<typename T::value_type>(name);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (std::size_t left = reader.count(name); left > 0; --left) {
      typename T::key_type key;
      read_value(reader, name, key);
      read_value(reader, name, value[key]);
    }
  } else if constexpr (requires { value.size(); }) {
    for (std::size_t left = reader.count(name); left > 0; --left)
      read_value(reader, name, value.emplace_back());
  } else if constexpr (requires { value.has_value(); }) {
    if (reader.flag(name)) read_value(reader, name, value.emplace());
  } else if constexpr (std::same_as<T, LogitsProcessor>) {
    reader.reject("it has logits processors, which cannot travel");
  } else {
    for_each_member(name, value,
                    [&](const char* inner, auto& member) { read_value(reader, inner, member); });
  }
}

template <class T>
Bytes encode(const T& value) {
  Writer writer;
  write_value(writer, value);
  return std::move(writer).bytes();
}

// Checks the sizes, but not the range of any number or enum. `subject` names the bytes in errors.
template <class T>
T decode(ByteSpan bytes, std::string_view subject) {
  Reader reader(bytes, subject);
  T value{};
  read_value(reader, "a length", value);
  reader.finish();
  return value;
}

}  // namespace samedraw::dp
