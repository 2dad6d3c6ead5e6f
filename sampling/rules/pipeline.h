// What a team does for one entry of each kind of job. Backends call these and nothing else.
#pragma once

#include "sampling/rules/choose.h"
#include "sampling/rules/drafts.h"
#include "sampling/rules/scoring.h"

namespace samedraw {

// Also copies `state` to `committed`, unless that is null.
template <class Team>
SAMEDRAW_TEAM void write_outcome(Team& team, const Outcomes& out, int index, int num_sampled,
                                 int num_nans, int output_start, const SlotState& state,
                                 SlotState* committed = nullptr) {
  team.for_each(out.max_tokens, [&](int i) {
    if (i >= num_sampled) out.token_ids[std::int64_t{index} * out.max_tokens + i] = 0;
    if (i > 0) return;
    out.num_sampled[index] = num_sampled;
    out.num_nans[index] = num_nans;
    out.output_start[index] = output_start;
    out.finish[index] = state.finish;
    out.fault[index] = state.fault;
    if (committed != nullptr) *committed = state;
  });
}

// Speculative verification of one request's rows: the row after its history, then one after each of
// its drafts. While `wants_row` is true, pass `verify` the choice for row `verified()`. Then call
// `commit`.
template <class Team>
class EntryStep {
 public:
  SAMEDRAW_TEAM EntryStep(Team& team, const StepJob& job, const Entry& entry, int index,
                          Request<Team> request)
      : team_(team),
        job_(job),
        entry_(entry),
        index_(index),
        request_(request),
        start_(request_.state().length) {}

  SAMEDRAW_TEAM bool wants_row() { return more_ && request_.check_open(); }
  [[nodiscard]] SAMEDRAW_TEAM int verified() const { return verified_; }
  [[nodiscard]] SAMEDRAW_TEAM const SlotState& state() const { return request_.state(); }

  // Samples the row that `verify` takes next.
  [[nodiscard]] SAMEDRAW_TEAM Choice choose() const {
    return choose_token_outlined(team_, job_, entry_, verified_, request_.slot(), request_.state());
  }

  // Takes the token, and goes on to the next row if it equals the draft.
  SAMEDRAW_TEAM void verify(const Choice& choice) {
    num_nans_ += choice.num_nans;
    if (choice.fault != Fault::none) return request_.fail(choice.fault);
    const int draft =
        verified_ < entry_.num_drafts ? job_.drafts_of(entry_, index_)[verified_] : -1;
    const bool editing = Team::kDenseRows && job_.mode == StepMode::edit;
    const int token = editing ? draft : choice.token;
    more_ = token == draft && is_token(token);
    if (!is_token(token)) return;
    const Outcomes& out = job_.outcomes;
    request_.write_next(
        token,
        editing ? nullptr : out.token_ids + std::int64_t{index_} * out.max_tokens + verified_);
    ++verified_;
    if (more_ || job_.mode == StepMode::commit) request_.accept(token);
  }

  // Writes the outcome. Outside `StepMode::commit`, it then puts the request back as it was.
  SAMEDRAW_TEAM void commit() {
    const Slot& slot = request_.slot();
    const int vocab_size = job_.slots.vocab_size;
    const bool keep = job_.mode == StepMode::commit;
    if (job_.mode != StepMode::edit) {
      SAMEDRAW_NO_UNROLL
      for (int row = verified_; row <= entry_.num_drafts && job_.table.ids != nullptr; ++row) {
        report_nothing(team_, slot.report, vocab_size, job_.table,
                       entry_.place.after(row, slot.report, vocab_size, job_.table.columns));
      }
      write_outcome(team_, job_.outcomes, index_, verified_, num_nans_, start_ - slot.prompt_length,
                    request_.state(), keep ? job_.slots.states + entry_.slot : nullptr);
    }
    if constexpr (Team::kTracksState) {
      if (!keep && request_.state().length > start_) roll_back(request_, start_);
    }
  }

 private:
  SAMEDRAW_TEAM_OUTLINE static void roll_back(Request<Team> request, int length) {
    request.undo_to(length);
  }

  [[nodiscard]] SAMEDRAW_TEAM bool is_token(int id) const {
    return id >= 0 && id < job_.slots.vocab_size;
  }

  Team& team_;
  const StepJob& job_;
  const Entry& entry_;
  int index_;
  Request<Team> request_;
  int start_;
  int verified_ = 0;
  int num_nans_ = 0;
  bool more_ = true;
};

// If the entry has no row to sample, as an idle one has not, writes its blank results and returns
// true.
template <class Team>
SAMEDRAW_TEAM bool skip_if_no_rows(Team& team, const StepJob& job, const Entry& entry, int index) {
  if (job.mode == StepMode::edit) return entry.processed_row < 0;
  if (entry.slot >= 0) return false;
  report_nothing(team, ReportOptions{}, job.slots.vocab_size, job.table, entry.place);
  write_outcome(team, job.outcomes, index, 0, 0, 0, SlotState{});
  return true;
}

// An entry's rows in turn, on one team.
template <SamplingTeam Team>
SAMEDRAW_TEAM void run_entry(Team& team, const StepJob& job, int index) {
  const Entry& entry = job.entries[index];
  if (skip_if_no_rows(team, job, entry, index)) return;
  EntryStep step(team, job, entry, index,
                 Request(team, job.slots.slots[entry.slot], job.slots.states[entry.slot]));
  while (step.wants_row()) step.verify(step.choose());
  step.commit();
}

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const AppendJob& job, int index) {
  const int slot = job.slot_ids[index];
  if (slot < 0) return;
  Request request(team, job.slots.slots[slot], job.slots.states[slot]);
  const std::int64_t count = job.counts == nullptr ? job.token_ids.columns : job.counts[index];
  if (!request.finished() && (count < 0 || count > job.token_ids.columns))
    request.fail(Fault::bad_token);
  const bool bulk = job.histogram.bins != nullptr;
  const int from = request.state().length;
  for (int i = 0; i < count && request.check_open(); ++i) {
    const int token = job.token_ids.row(index)[i];
    if (token < 0 || token >= job.slots.vocab_size) {
      request.fail(Fault::bad_token);
    } else if (bulk) {
      request.add_in_bulk(token);
    } else {
      request.write_next(token);
      request.accept(token);
    }
  }
  if (bulk) request.end_bulk(from, job.histogram);
  team.once([&] { job.slots.states[slot] = request.state(); });
}

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const TruncateJob& job, int /*index*/) {
  Request request(team, job.slots.slots[job.slot], job.slots.states[job.slot]);
  request.truncate(job.length, job.histogram);
  team.once([&] { job.slots.states[job.slot] = request.state(); });
}

}  // namespace samedraw
