#include "runner/outputs/packing.h"

#include <algorithm>
#include <utility>

#include "runner/outputs/assemble.h"
#include "samedraw/limits.h"
#include "sampling/jobs/columns.h"

namespace samedraw {
namespace {

constexpr std::string_view kMagic = "samedraw output";
// The version of a saved output. A change to what `pack` writes, or to the tables of arrays in
// samedraw/results.h, needs a new number, and a reader for the old one. Format 2 added the flat
// top n, and format 3 kept sets that are bitmaps.
constexpr int kFormat = 3;

// The oldest format that can hold an output, so that older releases read what they can.
int format_for(const Manifest& manifest) {
  if (manifest.has_kept_bitmaps()) return 3;
  return manifest.shape.top > 0 ? 2 : 1;
}

void write_report_options(Writer& writer, const ReportOptions& report) {
  writer.number(report.logprobs ? 1 + static_cast<int>(report.mode) : 0);
  if (!report.logprobs) return;
  writer.number((report.whole_vocab ? 1 : 0) | (report.entropy ? 2 : 0) |
                (report.kept_bitmaps ? 4 : 0));
  writer.number(report.top_n);
  writer.number(report.num_named);
  writer.number(report.max_kept);
}

ReportOptions read_report_options(Reader& reader, int most_kept) {
  const auto mode = reader.number<std::size_t>("logprobs_mode", 0, kLogprobsModeNames.size());
  if (mode == 0) return {};
  const int extras = reader.number("a request's flags", 0, most_kept > 0 ? 7 : 3);
  const bool kept_bitmaps = (extras & 4) != 0;
  return {.logprobs = true,
          .mode = static_cast<LogprobsMode>(mode - 1),
          .whole_vocab = (extras & 1) != 0,
          .entropy = (extras & 2) != 0,
          .top_n = reader.number("the number of top logprobs", 0, kMaxVocabSize),
          .num_named = reader.number("the number of named tokens", 0, kMaxListSize),
          .max_kept = reader.number("the room for a kept set",
                                    kept_bitmaps ? kMostOrderedKept + 1 : 0, most_kept),
          .kept_bitmaps = kept_bitmaps};
}

void write_request(Writer& writer, const RequestInfo& request) {
  writer.text(request.id);
  write_report_options(writer, request.report);
  writer.text(request.error_message);
  write_report_options(writer,
                       request.prompt_scores ? request.prompt_scores->report : ReportOptions{});
  if (!request.prompt_scores) return;
  writer.number(request.prompt_length);
  writer.number(request.prompt_scores->shape.rows);
}

// Prompt scores, which have no memory yet, are also added to `scores`.
std::shared_ptr<RequestInfo> read_request(Reader& reader, int vocab_size,
                                          std::vector<Scores*>& scores) {
  auto request = std::make_shared<RequestInfo>();
  request->id = reader.text("the length of a request id");
  request->report = read_report_options(reader, INT32_MAX);
  request->error_message = reader.text("the length of an error message");
  const ReportOptions report = read_report_options(reader, 0);
  if (!report.logprobs) return request;
  request->prompt_length = reader.number("a prompt's length", 0, kMaxModelLen);
  const int rows = reader.number("the number of prompt scores", 0, request->prompt_length);
  auto prompt = std::make_shared<Scores>(
      Scores{{}, {}, vocab_size, report, TableShape::uniform(rows, report, vocab_size)});
  scores.push_back(prompt.get());
  request->prompt_scores = std::move(prompt);
  return request;
}

std::shared_ptr<Manifest> read_manifest(Reader& reader, std::vector<Scores*>& scores) {
  const int vocab_size = reader.number("vocab_size", 1, kMaxVocabSize);
  const bool stateless = reader.flag("the flag of a stateless step");
  const int columns = reader.number("the width of the logprobs", 0, kMaxVocabSize + 1);
  const std::size_t entries = reader.count("the number of entries");
  auto manifest = std::make_shared<Manifest>(vocab_size, entries, columns);
  manifest->stateless = stateless;
  for (std::size_t i = 0; i < entries; ++i) {
    const int rows = reader.number("a request's number of rows", 0, kMaxDrafts + 1);
    manifest->add(rows == 0 ? nullptr : read_request(reader, vocab_size, scores),
                  std::max(rows, 1));
    if (manifest->shape.rows > kMaxRows) reader.reject("it has more than ", kMaxRows, " rows");
  }
  reader.finish();
  return manifest;
}

void check_ids(const Reader& reader, const std::int32_t* ids, std::int64_t count, int vocab_size) {
  std::uint32_t highest = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    highest = std::max(highest, static_cast<std::uint32_t>(ids[i]));
  }
  if (highest >= static_cast<std::uint32_t>(vocab_size)) {
    reader.reject("it has token id ", static_cast<std::int32_t>(highest),
                  ", which is outside the vocabulary");
  }
}

// Checks the token ids in all of the arrays' rows before `end`, except for the kept sets'.
template <class Arrays>
void check_ids(const Reader& reader, const Arrays& arrays, const Place& end, int vocab_size) {
  for_each_column<Arrays>([&](auto column) {
    if constexpr (std::is_same_v<decltype(column.blank), std::int32_t>) {
      if (column.token_ids && column.cells != RowCells::kept)
        check_ids(reader, arrays.*column.array, column.start(end, width_of(arrays)), vocab_size);
    }
  });
}

void check_prompt_scores(const Reader& reader, const Scores& scores) {
  const Table table = scores.table();
  Place end = scores.shape.end();
  // A prompt's named ids may hold padding, so they are checked apart from the other arrays.
  for (const std::int32_t& id : std::span(table.named_ids, std::exchange(end.named, 0))) {
    if (id != kPaddingToken && id != kAbsentToken) check_ids(reader, &id, 1, scores.vocab_size);
  }
  check_ids(reader, table, end, scores.vocab_size);
}

// Refuses results that would make `tolists` read out of bounds, or give an id that is no token.
void check_results(const Reader& reader, const Output& output) {
  const Manifest& manifest = *output.manifest;
  const Outcomes outcomes = output.outcomes();
  check_ids(reader, outcomes, Place{std::ssize(manifest.entries)}, manifest.vocab_size);
  const Table table = output.stored_table();
  check_ids(reader, table, manifest.shape.end(), manifest.vocab_size);
  manifest.for_each_row([&](const Place& place, const ReportOptions& report) {
    if (report.max_kept == 0 || report.is_kept_bitmap(table.num_kept[place.row])) return;
    check_ids(reader, table.kept_ids + place.kept, report.kept_cells(manifest.vocab_size),
              manifest.vocab_size);
  });
  for (std::size_t i = 0; i < manifest.entries.size(); ++i) {
    const Manifest::Entry& entry = manifest.entries[i];
    if (outcomes.num_sampled[i] < 0 || outcomes.num_sampled[i] > entry.rows) {
      reader.reject("entry ", i, " has ", outcomes.num_sampled[i], " tokens from ", entry.rows,
                    " rows");
    }
    if (static_cast<std::size_t>(outcomes.finish[i]) >= kFinishReasonNames.size()) {
      reader.reject("entry ", i, " has an unknown finish reason");
    }
    if (const Scores* scores = entry.prompt_scores()) check_prompt_scores(reader, *scores);
  }
}

// A copy of a GPU's output, and of its prompt scores, in the host's memory.
Output downloaded(const std::shared_ptr<Backend>& host, const Output& output) {
  auto manifest = std::make_shared<Manifest>(*output.manifest);
  for (Manifest::Entry& entry : manifest->entries) {
    if (entry.prompt_scores() == nullptr) continue;
    auto request = std::make_shared<RequestInfo>(*entry.request);
    auto scores = std::make_shared<Scores>(*request->prompt_scores);
    scores->buffer = on_host(*scores->backend, scores->buffer, scores->shape.bytes(), output.ready);
    scores->backend = host;
    request->prompt_scores = std::move(scores);
    entry.request = std::move(request);
  }
  return {host, on_host(*output.backend, output.buffer, manifest->bytes(), output.ready), manifest};
}

}  // namespace

Payload pack(const Output& output) {
  const Manifest& manifest = *output.manifest;
  Writer writer;
  writer.number(manifest.vocab_size);
  writer.number(manifest.stateless ? 1 : 0);
  writer.number(manifest.shape.columns);
  writer.number(manifest.entries.size());
  for (const Manifest::Entry& entry : manifest.entries) {
    writer.number(entry.request ? entry.rows : 0);
    if (entry.request) write_request(writer, *entry.request);
  }
  return {std::move(writer).bytes(), output.buffer, block_bytes(manifest)};
}

Output unpack(const Payload& payload, const std::shared_ptr<Backend>& backend,
              std::string_view subject) {
  Reader reader(payload.host, subject);
  std::vector<Scores*> prompts;
  Output output{backend, payload.data, read_manifest(reader, prompts)};
  std::size_t used = 0;
  const auto take = [&](std::size_t bytes) {
    if (bytes > payload.data_bytes - used) {
      reader.reject("it describes more than the ", payload.data_bytes, " bytes of results it has");
    }
    return Buffer(payload.data, payload.data.get() + std::exchange(used, used + bytes));
  };
  take(output.manifest->bytes());
  for (Scores* scores : prompts) {
    scores->backend = backend;
    scores->buffer = take(scores->shape.bytes());
  }
  if (used != payload.data_bytes) {
    reader.reject("it describes ", used, " bytes of results, but has ", payload.data_bytes);
  }
  if (backend->on_host()) check_results(reader, output);
  return output;
}

std::shared_ptr<const Manifest> unpack_manifest(const Payload& payload, std::string_view subject) {
  Reader reader(payload.host, subject);
  std::vector<Scores*> prompts;
  return read_manifest(reader, prompts);
}

Bytes to_bytes(const Output& output) {
  const std::shared_ptr<Backend> host = make_cpu_backend();
  const Output readable = output.backend->on_host() ? output : downloaded(host, output);
  const Output packed =
      assemble(host, output.manifest->vocab_size, all_of(readable), output.manifest->shape.columns);
  const Payload payload = pack(packed);
  Writer writer;
  writer.raw(std::as_bytes(std::span(kMagic)));
  writer.number(format_for(*packed.manifest));
  writer.array<std::byte>(payload.host);
  writer.raw({payload.data.get(), payload.data_bytes});
  return std::move(writer).bytes();
}

Output from_bytes(ByteSpan bytes) {
  constexpr std::string_view kSubject = "the saved output";
  Reader reader(bytes, kSubject);
  if (bytes.size() < kMagic.size() ||
      std::memcmp(reader.raw(kMagic.size()).data(), kMagic.data(), kMagic.size()) != 0) {
    refuse<CorruptDataError>("these bytes are not a saved samedraw output");
  }
  if (const int format = reader.number("its format", 1, INT32_MAX); format > kFormat) {
    refuse(kSubject, " has format ", format, ", but this samedraw reads up to ", kFormat,
           "; upgrade it");
  }
  const std::shared_ptr<Backend> host = make_cpu_backend();
  Payload payload{reader.array<std::byte>("the length of its manifest")};
  payload.data_bytes = reader.rest().size();
  payload.data = host->allocate(payload.data_bytes);
  host->upload(payload.data.get(), reader.rest().data(), payload.data_bytes);
  return unpack(payload, host, kSubject);
}

}  // namespace samedraw
