// The host's description of an output.
#pragma once

#include "samedraw/output.h"

namespace samedraw {

// What the host knows of a request. Outputs share it, so it is never changed, only replaced.
struct RequestInfo {
  std::string id;
  ReportOptions report;       // what was asked for
  std::string error_message;  // what a logits processor threw, or `fail_request` was given
  // The scores of the last `prompt_scores->shape.rows` prompt tokens, until they are delivered.
  std::shared_ptr<const Scores> prompt_scores;
  int prompt_length = 0;
};

// The message that a request gets when it ends with `fault`.
std::string describe_fault(Fault fault, const std::string& error_message = {});

// Describes an output's memory: first the `Outcomes`, then the `Table`.
struct Manifest {
  struct Entry {
    std::shared_ptr<const RequestInfo> request;  // null for an idle row
    int rows = 1;
    Place place;  // of its first row

    [[nodiscard]] ReportOptions report() const {
      return request ? request->report : ReportOptions{};
    }
    // Null if it has none.
    [[nodiscard]] const Scores* prompt_scores() const {
      return request ? request->prompt_scores.get() : nullptr;
    }
  };

  // Has memory for `capacity` entries, and a table of at least `columns` columns.
  Manifest(int vocab_size, std::size_t capacity, int columns = 0)
      : vocab_size(vocab_size), shape{.columns = columns} {
    entries.reserve(capacity);
  }

  int vocab_size;
  std::vector<Entry> entries;
  int max_tokens = 1;  // the most rows that one entry has
  TableShape shape;
  // From `sample`: the ids are only row numbers.
  bool stateless = false;

  // Adds an entry, and makes room for its results.
  void add(std::shared_ptr<const RequestInfo> request, int rows);
  // Calls visit(place, what it reports) for each row of logits, idle ones included.
  template <class F>
  void for_each_row(F visit) const {
    for (const Entry& entry : entries) {
      const ReportOptions report = entry.report();
      for (int row = 0; row < entry.rows; ++row)
        visit(entry.place.after(row, report, vocab_size, shape.columns), report);
    }
  }
  // Whether some row may store its kept set as a bitmap.
  [[nodiscard]] bool has_kept_bitmaps() const;
  // How many columns the table would need to hold every top n, those stored flat included.
  [[nodiscard]] int padded_columns() const;
  [[nodiscard]] std::size_t outcomes_bytes() const;
  [[nodiscard]] std::size_t bytes() const { return outcomes_bytes() + shape.bytes(); }
  [[nodiscard]] Outcomes outcomes_at(std::byte* base) const;
  [[nodiscard]] Table table_at(std::byte* base) const { return shape.at(base + outcomes_bytes()); }
};

}  // namespace samedraw
