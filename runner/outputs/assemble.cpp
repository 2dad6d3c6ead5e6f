#include "runner/outputs/assemble.h"

#include <algorithm>
#include <bit>

#include "sampling/jobs/columns.h"

namespace samedraw {
namespace {

const Manifest::Entry& entry_of(const EntryRef& pick) {
  return pick.from->manifest->entries[pick.entry];
}

// Collects copies of 4-byte cells. An array that either side lacks is passed over.
class CellCopies {
 public:
  // Copies `count` rows between two arrays whose widths may differ, and at most `most` cells of
  // each.
  template <class T>
  void rows(T* to, std::int64_t to_start, std::int64_t to_width, const T* from,
            std::int64_t from_start, std::int64_t from_width, std::int64_t count,
            std::int64_t most = INT32_MAX) {
    const std::size_t width = std::min({to_width, from_width, most});
    if (to == nullptr || from == nullptr || width == 0 || count == 0) return;
    Copy copy{to + to_start,     4 * static_cast<std::size_t>(to_width),
              from + from_start, 4 * static_cast<std::size_t>(from_width),
              4 * width,         static_cast<std::size_t>(count)};
    if (to_width == from_width && to_width <= most) {
      copy.to_pitch = copy.from_pitch = copy.bytes *= copy.rows;
      copy.rows = 1;
    }
    copies_.push_back(copy);
  }

  // Copies the rows in [first, end) of every array to `at`, and at most `width` cells of a row of
  // ids or values. Kept ids and a flat top n are left out, since the two sides' room may differ.
  template <class Arrays>
  void columns(const Arrays& to, const Place& at, const Arrays& from, const Place& first,
               const Place& end, int width = INT32_MAX) {
    for_each_column<Arrays>([&](auto column) {
      if (column.cells == RowCells::kept || column.cells == RowCells::top) return;
      const bool wide = column.cells == RowCells::table_width;
      const int to_width = wide ? width_of(to) : 1;
      const int from_width = wide ? width_of(from) : 1;
      rows(to.*column.array, column.start(at, to_width), to_width, from.*column.array,
           column.start(first, from_width), from_width,
           column.start(end, 1) - column.start(first, 1), width);
    });
  }

  [[nodiscard]] std::span<const Copy> all() const { return copies_; }

 private:
  std::vector<Copy> copies_;
};

// The size of an entry's largest kept set, where the host can read it, and otherwise its limit.
int kept_room(const EntryRef& pick) {
  const Manifest::Entry& entry = entry_of(pick);
  const int room = entry.request->report.max_kept;
  if (room == 0 || !pick.from->backend->on_host()) return room;
  const std::int32_t* sizes = pick.from->stored_table().num_kept + entry.place.row;
  return std::clamp(*std::max_element(sizes, sizes + entry.rows), 1, room);
}

// An entry's prompt scores in the new output, with no memory yet. If the host can read the source,
// the unscored rows at their start are left out, and this is null unless the step gave the
// request's first token.
std::shared_ptr<Scores> scores_room(const EntryRef& pick) {
  const Scores& scores = *entry_of(pick).request->prompt_scores;
  std::int64_t rows = scores.shape.rows;
  if (pick.from->backend->on_host()) {
    const Outcomes outcomes = pick.from->outcomes();
    if (outcomes.num_sampled[pick.entry] <= 0 || outcomes.output_start[pick.entry] != 0) return {};
    const std::int32_t* ranks = scores.table().ranks;
    rows -= std::find_if(ranks, ranks + rows, [](int rank) { return rank != 0; }) - ranks;
  }
  return std::make_shared<Scores>(
      Scores{{},
             {},
             scores.vocab_size,
             scores.report,
             TableShape::uniform(rows, scores.report, scores.vocab_size)});
}

// A request's prompt scores in a source, and in the new output.
using ScoresMove = std::pair<const Scores*, Scores*>;

void add_entry(Manifest& manifest, const EntryRef& pick, std::vector<ScoresMove>& moves) {
  if (pick.from == nullptr || !entry_of(pick).request) return manifest.add(nullptr, 1);
  const Manifest::Entry& entry = entry_of(pick);
  const int max_kept = kept_room(pick);
  if (max_kept == entry.request->report.max_kept && !entry.request->prompt_scores) {
    return manifest.add(entry.request, entry.rows);
  }
  auto request = std::make_shared<RequestInfo>(*entry.request);
  request->report.max_kept = max_kept;
  request->report.kept_bitmaps = request->report.is_kept_bitmap(max_kept);
  if (request->prompt_scores) {
    const std::shared_ptr<Scores> room = scores_room(pick);
    if (room) moves.emplace_back(request->prompt_scores.get(), room.get());
    request->prompt_scores = room;
  }
  manifest.add(std::move(request), entry.rows);
}

// Each output that `picks` name, once.
std::vector<const Output*> sources_of(std::span<const EntryRef> picks) {
  std::vector<const Output*> sources;
  for (const EntryRef& pick : picks) {
    if (pick.from != nullptr && (sources.empty() || sources.back() != pick.from))
      sources.push_back(pick.from);
  }
  std::sort(sources.begin(), sources.end(), std::less());
  sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
  return sources;
}

// Whether the entry's top n may be flat in one output and in the table of another.
bool is_wide(const EntryRef& pick) {
  return pick.from != nullptr && entry_of(pick).report().top_n > TableShape::kWidestTopN;
}

// Copies the top n of an entry that `is_wide`.
void copy_wide_top(CellCopies& copies, const Table& to, const Place& at, const EntryRef& pick) {
  const Manifest::Entry& entry = entry_of(pick);
  const ReportOptions& report = entry.request->report;
  const TopCells target(to, at, report);
  const TopCells source(pick.from->stored_table(), entry.place, report);
  copies.rows(target.ids, 0, target.pitch, source.ids, 0, source.pitch, entry.rows, report.top_n);
  copies.rows(target.values, 0, target.pitch, source.values, 0, source.pitch, entry.rows,
              report.top_n);
}

// Copies picks[begin] to picks[end - 1], which are neighbours in one source, or one wide entry.
void copy_run(CellCopies& copies, const Output& to, std::span<const EntryRef> picks,
              std::size_t begin, std::size_t end) {
  const Output& from = *picks[begin].from;
  const Table to_table = to.stored_table();
  const Table from_table = from.stored_table();
  const Manifest::Entry& last = entry_of(picks[end - 1]);
  const auto row = [](std::size_t entry) { return Place{static_cast<std::int64_t>(entry)}; };
  copies.columns(to.outcomes(), row(begin), from.outcomes(), row(picks[begin].entry),
                 row(picks[end - 1].entry + 1));
  copies.columns(to_table, to.manifest->entries[begin].place, from_table,
                 entry_of(picks[begin]).place,
                 last.place.after(last.rows, last.report(), from.manifest->vocab_size),
                 is_wide(picks[begin]) ? 1 : INT32_MAX);
  if (is_wide(picks[begin]))
    copy_wide_top(copies, to_table, to.manifest->entries[begin].place, picks[begin]);
  for (std::size_t i = begin; i < end && to_table.num_kept != nullptr; ++i) {
    const Manifest::Entry& source = entry_of(picks[i]);
    const Manifest::Entry& target = to.manifest->entries[i];
    if (!source.request) continue;
    const int vocab_size = from.manifest->vocab_size;
    copies.rows(to_table.kept_ids, target.place.kept, target.request->report.kept_cells(vocab_size),
                from_table.kept_ids, source.place.kept,
                source.request->report.kept_cells(vocab_size), source.rows);
  }
}

// Copies all entries, with one copy for each array of a run of neighbours.
void copy_entries(CellCopies& copies, const Output& output, std::span<const EntryRef> picks) {
  for (std::size_t begin = 0, end = 0; begin < picks.size(); begin = end) {
    for (++end; end < picks.size(); ++end) {
      if (picks[end].from != picks[begin].from || picks[end].entry != picks[end - 1].entry + 1 ||
          is_wide(picks[end - 1]) || is_wide(picks[end]))
        break;
    }
    if (picks[begin].from != nullptr) copy_run(copies, output, picks, begin, end);
  }
}

// Cells that no source fills must have the values of a row that reports nothing.
void fill_with_blanks(const Output& output) {
  output.backend->fill(output.buffer.get(), 0, output.manifest->bytes() / 4);
  for_each_column<Table>([&, table = output.stored_table()](auto column) {
    // A flat array has no cell that its source lacks.
    if (column.blank == 0 || column.flat() || table.*column.array == nullptr) return;
    output.backend->fill(table.*column.array, std::bit_cast<std::uint32_t>(column.blank),
                         column.start(output.manifest->shape.end(), table.columns));
  });
}

}  // namespace

std::vector<EntryRef> all_of(const Output& output) {
  std::vector<EntryRef> picks(output.manifest->entries.size());
  for (std::size_t i = 0; i < picks.size(); ++i) picks[i] = {&output, i};
  return picks;
}

std::size_t block_bytes(const Manifest& manifest) {
  std::size_t bytes = manifest.bytes();
  for (const Manifest::Entry& entry : manifest.entries) {
    if (const Scores* scores = entry.prompt_scores()) bytes += scores->shape.bytes();
  }
  return bytes;
}

Output assemble(const std::shared_ptr<Backend>& backend, int vocab_size,
                std::span<const EntryRef> picks, int columns) {
  auto manifest = std::make_shared<Manifest>(vocab_size, picks.size(), columns);
  std::vector<ScoresMove> moves;
  for (const EntryRef& pick : picks) add_entry(*manifest, pick, moves);
  manifest->stateless =
      !picks.empty() && std::all_of(picks.begin(), picks.end(), [](const EntryRef& pick) {
        return pick.from != nullptr && pick.from->manifest->stateless;
      });
  Output output{backend, backend->allocate(block_bytes(*manifest)), manifest};
  if (picks.empty()) return output;

  fill_with_blanks(output);
  CellCopies copies;
  copy_entries(copies, output, picks);
  std::byte* unused = output.buffer.get() + manifest->bytes();
  for (const auto& [from, to] : moves) {
    to->backend = backend;
    to->buffer = Buffer(output.buffer, unused);
    unused += to->shape.bytes();
    const auto row = [&scores = *from](std::int64_t index) {
      return Place{}.after(index, scores.report, scores.vocab_size);
    };
    copies.columns(to->table(), {}, from->table(), row(from->shape.rows - to->shape.rows),
                   row(from->shape.rows));
  }
  const std::vector<const Output*> sources = sources_of(picks);
  for (const Output* source : sources) source->begin_read(*backend);
  backend->copy_all(copies.all());
  output.record_ready();
  for (const Output* source : sources) source->end_read(output.ready);
  return output;
}

}  // namespace samedraw
