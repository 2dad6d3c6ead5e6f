#include "samedraw/output.h"

#include <algorithm>

#include "runner/backend_for.h"
#include "runner/outputs/manifest.h"
#include "sampling/jobs/columns.h"
#include "sampling/support/block_layout.h"

namespace samedraw {
namespace {

// Cells are 4 bytes each, so the arrays lie end to end.
constexpr std::size_t kCellBytes = 4;

Table lay_out(const TableShape& shape, BlockLayout& block) {
  Table table{};
  if (shape.columns == 0) return table;
  table.columns = shape.columns;
  for_each_column<Table>([&](auto column) {
    static_assert(sizeof column.blank == kCellBytes);
    if (has_column(shape, column.cells))
      block.place(table.*column.array, column.start(shape.end(), shape.columns));
  });
  return table;
}

Outcomes lay_out(const Manifest& manifest, BlockLayout& block) {
  Outcomes outcomes{};
  outcomes.max_tokens = manifest.max_tokens;
  for_each_column<Outcomes>([&](auto column) {
    static_assert(sizeof column.blank == kCellBytes);
    block.place(outcomes.*column.array,
                column.start({std::ssize(manifest.entries)}, manifest.max_tokens));
  });
  return outcomes;
}

template <class Shape>
std::size_t bytes_of(const Shape& shape) {
  BlockLayout block(nullptr, kCellBytes);
  lay_out(shape, block);
  return block.bytes();
}

}  // namespace

TableShape TableShape::uniform(std::int64_t rows, const ReportOptions& report, int vocab_size) {
  TableShape shape{.columns = report.logprobs ? 1 + report.top_n : 0};
  shape.add_rows(rows, report, vocab_size);
  return shape;
}

Place TableShape::add_rows(std::int64_t count, const ReportOptions& report, int vocab_size) {
  if (report.logprobs)
    columns = std::max(columns, report.top_n > kWidestTopN ? 1 : 1 + report.top_n);
  const Place first = end();
  const Place next = first.after(count, report, vocab_size, columns);
  *this = {next.row,  columns, entropy || report.entropy, next.named, next.vocab,
           next.kept, next.top};
  return first;
}

std::size_t TableShape::bytes() const { return bytes_of(*this); }

Table TableShape::at(std::byte* base) const {
  BlockLayout block(base, kCellBytes);
  return lay_out(*this, block);
}

void Manifest::add(std::shared_ptr<const RequestInfo> request, int rows) {
  const Place place = shape.add_rows(rows, request ? request->report : ReportOptions{}, vocab_size);
  max_tokens = std::max(max_tokens, rows);
  entries.push_back({std::move(request), rows, place});
}

std::size_t Manifest::outcomes_bytes() const { return bytes_of(*this); }

Outcomes Manifest::outcomes_at(std::byte* base) const {
  BlockLayout block(base, kCellBytes);
  return lay_out(*this, block);
}

bool Manifest::has_kept_bitmaps() const {
  return std::ranges::any_of(entries,
                             [](const Entry& entry) { return entry.report().kept_bitmaps; });
}

int Manifest::padded_columns() const {
  int columns = shape.columns;
  if (shape.top == 0) return columns;
  for (const Entry& entry : entries) columns = std::max(columns, 1 + entry.report().top_n);
  return columns;
}

void Output::move_to(Buffer memory) {
  memory = backend->adopt(std::move(memory));
  backend->wait_for_uses(memory);
  backend->copy(memory.get(), buffer.get(), manifest->bytes());
  std::swap(buffer, memory);
  record_ready();
  backend->record_use(memory, ready);
}

Output Output::as_of(void* stream) const {
  Output copy = *this;
  if (ready || backend->on_host()) return copy;
  const std::shared_ptr<Backend> reader = backend_beside(*backend, stream);
  begin_read(*reader);
  copy.ready = reader->record_event();
  return copy;
}

Outcomes Output::outcomes() const { return manifest->outcomes_at(buffer.get()); }
const TableShape& Output::shape() const { return manifest->shape; }
Table Output::stored_table() const { return manifest->table_at(buffer.get()); }

void Output::record_ready() noexcept {
  ready = backend->record_event();
  backend->record_use(buffer, ready);
}

void Output::begin_read(Backend& reader) const {
  if (&reader == backend.get()) return;
  if (ready) return reader.wait_for(ready);
  for (const Event& event : backend->events_so_far()) reader.wait_for(event);
}

void Output::end_read(const Event& done) const noexcept {
  if (!done) return;
  backend->record_use(buffer, done);
  for (const Manifest::Entry& entry : manifest->entries) {
    if (const Scores* scores = entry.prompt_scores()) backend->record_use(scores->buffer, done);
  }
}

}  // namespace samedraw
