#include "dp/sharded/prompt_scores.h"

#include "runner/checks.h"
#include "runner/locked_runner.h"
#include "sampling/jobs/columns.h"

namespace samedraw::dp {
namespace {

// The cells that a chunk's job writes in one array.
struct Cells {
  void* start;
  std::size_t bytes;
  bool token_ids;
};

std::vector<Cells> cells_of(const std::optional<ScoreJob>& job) {
  std::vector<Cells> cells;
  if (!job) return cells;
  const Place end = job->place.after(job->logits.rows, job->report, job->vocab_size);
  for_each_column<Table>([&, table = job->table](auto column) {
    const std::int64_t first = column.start(job->place, table.columns);
    const std::size_t count = column.start(end, table.columns) - first;
    if (count == 0 || table.*column.array == nullptr) return;
    // The ids that each position names for itself may hold padding.
    const bool padded = column.cells == RowCells::named && job->named.stride > 0;
    cells.push_back(
        {table.*column.array + first, count * sizeof column.blank, column.token_ids && !padded});
  });
  return cells;
}

std::size_t bytes_of(std::span<const Cells> arrays) {
  std::size_t bytes = 0;
  for (const Cells& cells : arrays) bytes += cells.bytes;
  return bytes;
}

}  // namespace

Payload pack_prompt_scores(Runner& runner, Backend& backend, std::string_view req_id, int start,
                           std::int64_t rows) {
  Writer writer;
  writer.number(rows);
  Payload payload{std::move(writer).bytes()};
  LockedRunner locked(runner);
  const std::vector<Cells> arrays = cells_of(locked.prompt_job(req_id, rows, start));
  payload.data = backend.allocate(bytes_of(arrays));
  for (const Cells& cells : arrays) {
    backend.copy(payload.data.get() + payload.data_bytes, cells.start, cells.bytes);
    payload.data_bytes += cells.bytes;
  }
  return payload;
}

void unpack_prompt_scores(Runner& runner, std::string_view req_id, int start,
                          const Payload& payload) {
  LockedRunner locked(runner);
  const int prompt_length = locked.slot(req_id).prompt_length;
  Reader reader(payload.host, "the owner's chunk of prompt scores");
  if (start < 0 || start > prompt_length) reader.reject("it is outside the prompt");
  const int rows = reader.number("its number of rows", 0, prompt_length - start);
  const std::vector<Cells> arrays = cells_of(locked.prompt_job(req_id, rows, start));
  if (bytes_of(arrays) != payload.data_bytes) reader.reject("its size is wrong");
  const std::byte* next = payload.data.get();
  for (const Cells& cells : arrays) {
    if (cells.token_ids && locked.backend()->on_host()) {
      check_token_ids("the owner's chunk of prompt scores",
                      {reinterpret_cast<const std::int32_t*>(next), cells.bytes / 4},
                      locked.config().vocab_size);
    }
    locked.backend()->copy(cells.start, next, cells.bytes);
    next += cells.bytes;
  }
}

}  // namespace samedraw::dp
