// The host's description of an output.
#pragma once

#include "samedraw/output.h"

namespace samedraw {

// What the host knows of a request. Outputs share it, so a change makes a new one.
struct RequestInfo {
  std::string id;
  ReportOptions report;         // what was asked for
  std::string processor_error;  // from a logits processor, or from `fail_request`
  // The scores of the last `prompt_scores->shape.rows` prompt tokens, until they are delivered.
  std::shared_ptr<const Scores> prompt_scores;
  int prompt_length = 0;
};

// Describes an output's memory: first the `Outcomes`, then the `Table`.
struct Manifest {
  struct Entry {
    std::shared_ptr<const RequestInfo> request;  // null for an idle row
    int rows = 1;
    Place place;
  };

  int vocab_size = 0;
  std::vector<Entry> entries;
  int max_tokens = 1;
  TableShape shape;
  // From `sample`: the ids are only row numbers.
  bool stateless = false;

  void add(std::shared_ptr<const RequestInfo> request, int rows);
  // Calls visit(place, what it reports) for each row of logits, idle ones included.
  template <class F>
  void for_each_row(F visit) const {
    for (const Entry& entry : entries) {
      const ReportOptions report = entry.request ? entry.request->report : ReportOptions{};
      for (int row = 0; row < entry.rows; ++row)
        visit(entry.place.after(row, report, vocab_size, shape.columns), report);
    }
  }
  // Whether some row may store its kept set as a bitmap.
  [[nodiscard]] bool has_kept_bitmaps() const;
  // The columns that would hold every top n.
  [[nodiscard]] int padded_columns() const;
  [[nodiscard]] std::size_t outcomes_bytes() const;
  [[nodiscard]] std::size_t bytes() const { return outcomes_bytes() + shape.bytes(); }
  [[nodiscard]] Outcomes outcomes_at(std::byte* base) const;
  [[nodiscard]] Table table_at(std::byte* base) const { return shape.at(base + outcomes_bytes()); }
};

}  // namespace samedraw
