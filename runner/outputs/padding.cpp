// A very wide top n is stored flat. For a caller that wants every top n in the table, this builds a
// copy with wider rows.
#include <mutex>

#include "runner/backend_for.h"
#include "runner/outputs/assemble.h"

namespace samedraw {

struct PaddedCopy {
  std::once_flag built;
  Output output;
};

std::shared_ptr<PaddedCopy> padded_copy_for(const Manifest* manifest) {
  return manifest != nullptr && manifest->shape.top > 0 ? std::make_shared<PaddedCopy>() : nullptr;
}

Output Output::padded(void* stream) const {
  // The same memory, described as if no request asked for more than its top n.
  auto tops = std::make_shared<Manifest>(*manifest);
  for (Manifest::Entry& entry : tops->entries) {
    entry.place = {.row = entry.place.row, .top = entry.place.top};
    if (!entry.request) continue;
    const ReportOptions& report = entry.request->report;
    entry.request = std::make_shared<RequestInfo>(RequestInfo{
        entry.request->id, {.logprobs = report.logprobs, .top_n = report.top_n}, {}, {}});
  }
  const Output source{backend, buffer, tops, ready};
  const std::shared_ptr<Backend> beside = backend_beside(*backend, stream);
  const TrimGuard trim(*beside);
  return assemble(beside, manifest->vocab_size, all_of(source), manifest->padded_columns());
}

Table Output::table() const {
  Table table = stored_table();
  if (manifest->shape.top == 0) return table;
  Output& copy = padded_copy->output;
  std::call_once(padded_copy->built, [&] {
    copy = padded();
    on_host(*copy.backend, copy.buffer, 1, copy.ready);  // waits, so that any stream may read it
  });
  const Table wide = copy.stored_table();
  table.columns = wide.columns;
  table.ids = wide.ids;
  table.values = wide.values;
  return table;
}

}  // namespace samedraw
