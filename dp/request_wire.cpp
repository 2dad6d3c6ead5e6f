#include "dp/request_wire.h"

#include <algorithm>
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

void write(Writer& writer, const PromptTokenIds& named) {
  write(writer, named.everywhere);
  write(writer, named.by_place);
}

void write(Writer& writer, const LogitBias& biases) {
  writer.number(biases.size());
  for (const auto& [id, bias] : biases) {
    write(writer, id);
    write(writer, bias);
  }
}

void write(Writer& writer, const RepetitionDetection& rule) {
  for (const Int number : {rule.min_pattern_size, rule.max_pattern_size, rule.min_count})
    write(writer, number);
  write(writer, rule.end_thinking);
}

void write(Writer& writer, const LengthPenalty& penalty) {
  write(writer, penalty.start);
  write(writer, penalty.factor);
}

void write(Writer& writer, const ThinkingParams& fields);

template <class T>
void write(Writer& writer, const std::optional<T>& value) {
  write(writer, value.has_value());
  if (value) write(writer, *value);
}

void write(Writer& writer, const ThinkingParams& fields) {
  for_each_thinking_field(
      [&](const char* /*name*/, auto member) { write(writer, fields.*member); });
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

void read(Reader& reader, const char* name, PromptTokenIds& named) {
  read(reader, name, named.everywhere);
  read(reader, name, named.by_place);
}

void read(Reader& reader, const char* name, LogitBias& biases) {
  for (std::size_t left = reader.count(name); left > 0; --left) {
    const auto id = reader.fixed<std::int32_t>();
    biases[id] = reader.fixed<double>();
  }
}

void read(Reader& reader, const char* name, RepetitionDetection& rule) {
  rule = {reader.fixed<Int>(), reader.fixed<Int>(), reader.fixed<Int>(), reader.flag(name)};
}

void read(Reader& reader, const char* /*name*/, LengthPenalty& penalty) {
  penalty = {reader.fixed<Int>(), reader.fixed<double>()};
}

void read(Reader& reader, const char* name, ThinkingParams& fields);

template <class T>
void read(Reader& reader, const char* name, std::optional<T>& value) {
  if (reader.flag(name)) read(reader, name, value.emplace());
}

void read(Reader& reader, const char* /*name*/, ThinkingParams& fields) {
  for_each_thinking_field(
      [&](const char* name, auto member) { read(reader, name, fields.*member); });
}

}  // namespace

void write_params(Writer& writer, const SamplingParams& params) {
  for_each_field([&](const Field& /*field*/, auto member) { write(writer, params.*member); });
  writer.number(params.completion_index);
}

SamplingParams read_params(Reader& reader) {
  SamplingParams params;
  for_each_field(
      [&](const Field& field, auto member) { read(reader, field.name, params.*member); });
  params.completion_index = static_cast<int>(reader.number("a completion's index", 0, INT32_MAX));
  return params;
}

ReceivedStep::ReceivedStep(const RankStep& step)
    : RankStep(step), words_per_row(step.grammar_bitmask.columns) {
  const IntMatrix bitmask = std::exchange(grammar_bitmask, {});
  for (std::int64_t row = 0; row < bitmask.rows; ++row) {
    const std::span words(bitmask.row(row), words_per_row);
    if (std::ranges::any_of(words, [](std::int32_t word) { return word != -1; }))
      masks[row].assign(words.begin(), words.end());
  }
}

void write_step(Writer& writer, const ReceivedStep& step) {
  writer.number(step.req_ids.size());
  for (const OwnedReqId& id : step.req_ids) {
    writer.number(id ? 1 : 0);
    if (id) writer.text(*id);
  }
  writer.number(step.draft_token_ids.size());
  for (const TokenIds& drafts : step.draft_token_ids) writer.array<std::int32_t>(drafts);
  writer.number(step.removed.size());
  for (const std::string& id : step.removed) writer.text(id);
  writer.number(step.added.size());
  for (const NewRequest& request : step.added) {
    writer.text(request.req_id);
    writer.array<std::int32_t>(request.prompt_token_ids);
    write_params(writer, request.params);
    writer.array<std::int32_t>(request.output_token_ids);
  }
  writer.number(step.refused.size());
  for (const auto& [id, cause] : step.refused) {
    writer.text(id);
    writer.text(cause);
  }
  writer.number(step.words_per_row);
  writer.number(step.masks.size());
  for (const auto& [row, words] : step.masks) {
    writer.number(row);
    writer.array<std::int32_t>(words);
  }
}

ReceivedStep read_step(Reader& reader) {
  ReceivedStep step;
  step.req_ids.resize(reader.count("the number of entries"));
  for (OwnedReqId& id : step.req_ids) {
    if (reader.flag("the mark of an idle row")) id = reader.text("the length of a request id");
  }
  step.draft_token_ids.resize(reader.count("the number of lists of drafts"));
  for (TokenIds& drafts : step.draft_token_ids) {
    drafts = reader.array<std::int32_t>("a request's number of drafts");
  }
  step.removed.resize(reader.count("the number of removals"));
  for (std::string& id : step.removed) id = reader.text("the length of a request id");
  for (std::size_t left = reader.count("the number of arrivals"); left > 0; --left) {
    step.added.push_back({std::string(reader.text("the length of a request id")),
                          reader.array<std::int32_t>("a prompt's length"), read_params(reader),
                          reader.array<std::int32_t>("an output's length")});
  }
  for (std::size_t left = reader.count("the number of refused arrivals"); left > 0; --left) {
    const std::string id(reader.text("the length of a request id"));
    step.refused[id] = reader.text("the length of a cause");
  }
  step.words_per_row = reader.number("the width of the bitmask", 0, INT32_MAX);
  for (std::size_t left = reader.count("the number of masked rows"); left > 0; --left) {
    auto& words = step.masks[reader.number("a masked row", 0, kMaxRows)];
    words = reader.array<std::int32_t>("the width of a masked row");
    if (words.size() != step.words_per_row) reader.reject("its masked rows differ in width");
  }
  reader.finish();
  return step;
}

}  // namespace samedraw::dp
