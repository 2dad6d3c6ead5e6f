// Records what each stage leaves of a row, for `Runner::trace`.
#pragma once

#include "samedraw/stages.h"
#include "sampling/row/row.h"

namespace samedraw {

struct Trace {
  float* rows;  // null records nothing
  int vocab_size;

  template <class Team, class F>
  SAMEDRAW_TEAM void record(Team& team, Stage stage, F value) const {
    if (!Team::kDenseRows || rows == nullptr) return;
    float* row = rows + static_cast<std::int64_t>(stage) * vocab_size;
    team.for_each(vocab_size, [&](int id) { row[id] = value(id); });
  }

  template <class Team>
  SAMEDRAW_TEAM void record_row(Team& team, Stage stage, const Row& row) const {
    record(team, stage, [&](int id) { return row.at(id); });
  }
};

}  // namespace samedraw
