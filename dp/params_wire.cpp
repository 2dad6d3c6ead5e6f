#include "dp/params_wire.h"

#include <type_traits>

namespace samedraw::dp {
namespace {

template <class T>
void write(Writer& writer, const T& value) {
  static_assert(std::has_unique_object_representations_v<T> || std::is_same_v<T, double> ||
                std::is_same_v<T, Seed>);
  writer.fixed(value);
}

template <class T>
void write(Writer& writer, const std::vector<T>& values) {
  writer.number(values.size());
  if constexpr (!std::is_same_v<T, LogitsProcessor>) {
    for (const T& value : values) write(writer, value);
  }
}

void write(Writer& writer, const LogitBias& biases) {
  writer.number(biases.size());
  for (const auto& [id, bias] : biases) {
    write(writer, id);
    write(writer, bias);
  }
}

template <class T>
void write(Writer& writer, const std::optional<T>& value) {
  write(writer, value.has_value());
  if (value) write(writer, *value);
}

template <class T>
void read(Reader& reader, const char* /*name*/, T& value) {
  value = reader.fixed<T>();
}

void read(Reader& reader, const char* name, bool& value) { value = reader.flag(name); }

template <class T>
void read(Reader& reader, const char* name, std::vector<T>& values) {
  if constexpr (std::is_same_v<T, LogitsProcessor>) {
    reader.number(name, 0, 0);
  } else {
    values.resize(reader.count(name));
    for (T& value : values) read(reader, name, value);
  }
}

void read(Reader& reader, const char* name, LogitBias& biases) {
  for (std::size_t left = reader.count(name); left > 0; --left) {
    const auto id = reader.fixed<std::int32_t>();
    biases[id] = reader.fixed<double>();
  }
}

template <class T>
void read(Reader& reader, const char* name, std::optional<T>& value) {
  if (reader.flag(name)) read(reader, name, value.emplace());
}

}  // namespace

void write_params(Writer& writer, const SamplingParams& params) {
  for_each_field([&](const Field& /*field*/, auto member) { write(writer, params.*member); });
}

SamplingParams read_params(Reader& reader) {
  SamplingParams params;
  for_each_field(
      [&](const Field& field, auto member) { read(reader, field.name, params.*member); });
  return params;
}

}  // namespace samedraw::dp
