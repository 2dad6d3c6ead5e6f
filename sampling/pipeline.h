// What a team does for one entry of each kind of job. Backends call these and nothing else.
#pragma once

#include "sampling/edits.h"
#include "sampling/filters.h"
#include "sampling/report.h"

namespace samedraw {

// A request's rows in one step: the row after its history, then one after each of its drafts.
template <class Team>
class EntryStep {
 public:
  SAMEDRAW_TEAM EntryStep(Team& team, const StepJob& job, const Entry& entry)
      : team_(team),
        job_(job),
        entry_(entry),
        request_(team, team.keep_near(job.slots.slots[entry.slot]), job.slots.states[entry.slot]),
        trace_{job.trace, job.slots.vocab_size} {}

  SAMEDRAW_TEAM void run(int index) {
    const Slot& slot = request_.slot();
    const int start = request_.state().length;
    const bool editing = job_.mode == StepMode::edit;
    const std::int32_t* drafts = entry_.drafts != nullptr ? entry_.drafts : job_.drafts.row(index);
    int done = 0;
    for (bool more = true; more && request_.check_open();) {
      const int draft = done < entry_.num_drafts ? drafts[done] : -1;
      const int token = work_on_row(done, draft);
      if (token < 0 || token >= job_.slots.vocab_size) break;
      ++done;
      request_.propose(token);
      more = token == draft;
      if (more || job_.mode == StepMode::commit) request_.accept();
    }
    if (!editing) {
      for (int row = done; row <= entry_.num_drafts; ++row) {
        report_nothing(team_, slot.ask, job_.slots.vocab_size, job_.table, place(row));
      }
      write_outcome(team_, job_.outcomes, index,
                    {slot.history.tokens + start, static_cast<std::size_t>(done)}, num_nans_,
                    start - slot.prompt_length, request_.state());
    }
    if (job_.mode == StepMode::commit) {
      team_.once([&] { job_.slots.states[entry_.slot] = request_.state(); });
    } else if (request_.state().length > start) {
      request_.truncate(start);
    }
  }

  SAMEDRAW_TEAM static void write_outcome(Team& team, const Outcomes& out, int index, IdSpan tokens,
                                          int num_nans, int output_start, const SlotState& state) {
    team.for_each(out.max_tokens, [&](int i) {
      out.token_ids[std::int64_t{index} * out.max_tokens + i] = i < size_of(tokens) ? tokens[i] : 0;
      if (i > 0) return;
      out.num_sampled[index] = size_of(tokens);
      out.num_nans[index] = num_nans;
      out.output_start[index] = output_start;
      out.finish[index] = state.finish;
      out.fault[index] = state.fault;
    });
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM Place place(int row) const {
    return entry_.place.after(row, request_.slot().ask, job_.slots.vocab_size);
  }

  SAMEDRAW_TEAM int fail(Fault fault) {
    request_.fail(fault);
    return -1;
  }

  // Returns the row's token, or -1 if the request failed. When editing, returns the draft.
  SAMEDRAW_TEAM int work_on_row(int row, int draft) {
    const std::int64_t index = entry_.place.row + row;
    Row raw{job_.logits.row(index), job_.logits.dtype, job_.slots.vocab_size};
    const Summary summary = team_.summarize(raw, index);
    raw.tile_max = summary.tile_max;
    num_nans_ += summary.num_nans;
    trace_.record_row(team_, Stage::raw, raw);

    Overlay overlay(team_, raw);
    float* dense = entry_.processed_row < 0
                       ? nullptr
                       : job_.processed + (std::int64_t{entry_.processed_row} + row) * raw.size;
    if (dense == nullptr || job_.mode == StepMode::edit) {
      apply_edits(team_, request_.slot(), request_.state(), job_.grammar.row(index), trace_,
                  overlay);
    } else if (job_.processor_failed[entry_.processed_row + row] != 0) {
      return fail(Fault::processor_failed);
    } else {
      overlay.replace(dense);
      trace_.record_row(team_, Stage::logits_processors, overlay.row());
    }
    if (job_.mode == StepMode::edit) {
      team_.for_each(raw.size, [&](int id) { dense[id] = overlay.row().at(id); });
      return draft;
    }
    return sample(raw, overlay.settle(), place(row));
  }

  SAMEDRAW_TEAM int sample(const Row& raw, const Row& edited, const Place& place) {
    const Slot& slot = request_.slot();
    const SlotState& state = request_.state();
    Distribution kept(team_, edited);
    if (kept.empty()) {
      return fail(Distribution(team_, raw).empty() ? Fault::no_finite_logit : Fault::all_masked);
    }
    kept.drop_outshone();
    for (int i = 0; i < slot.filters.count; ++i) {
      apply_filter(slot.filters.order[i], slot, state, kept);
      trace_.record(team_, slot.filters.order[i],
                    [&](int id) { return tempered(kept.logit(id), kept.scale().temperature); });
    }

    int token = 0;
    if (request_.output_length() < size_of(slot.forced_ids)) {
      token = slot.forced_ids[request_.output_length()];
    } else {
      token = slot.filters.greedy ? kept.first()
                                  : kept.draw(Noise(slot.seed, position_of(slot, state)));
    }

    if (!slot.ask.logprobs) {
      report_nothing(team_, slot.ask, raw.size, job_.table, place);
      return token;
    }
    if (job_.table.num_kept != nullptr) report_kept_set(kept, slot.ask, job_.table, place);
    if (slot.ask.mode == LogprobsMode::tempered_logprobs) {
      kept = Distribution(team_, edited, kept.scale().temperature);
    } else if (slot.ask.mode == LogprobsMode::raw_logprobs ||
               slot.ask.mode == LogprobsMode::raw_logits) {
      kept = Distribution(team_, raw);
    }
    report_token(kept, token, slot.ask, slot.named_ids, job_.table, place);
    return token;
  }

  Team& team_;
  const StepJob& job_;
  const Entry& entry_;
  Request<Team> request_;
  Trace trace_;
  int num_nans_ = 0;
};

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const StepJob& job, int index) {
  const Entry& entry = (*job.entries)[index];
  if (job.mode == StepMode::edit && entry.processed_row < 0) return;
  if (entry.slot >= 0) return EntryStep<Team>(team, job, entry).run(index);
  report_nothing(team, Ask{}, job.slots.vocab_size, job.table, entry.place);
  EntryStep<Team>::write_outcome(team, job.outcomes, index, {}, 0, 0, SlotState{});
}

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const ScoreJob& job, int index) {
  const Place place = job.place.after(index, job.ask, job.vocab_size);
  const int token = job.token_ids[index];
  if (token < 0)
    return report_nothing(team, job.ask, job.vocab_size, job.table, place, job.unscored_value);
  Row raw{job.logits.row(index), job.logits.dtype, job.vocab_size};
  raw.tile_max = team.summarize(raw, index).tile_max;
  Overlay overlay(team, raw);
  if (job.kept_offsets != nullptr) {
    const std::int64_t begin = job.kept_offsets[index];
    overlay.keep_only(job.kept_ids + begin, static_cast<int>(job.kept_offsets[index + 1] - begin));
  }
  const float temperature = job.temperatures == nullptr ? 1 : job.temperatures[index];
  report_token(Distribution(team, overlay.settle(), temperature), token, job.ask, job.named_ids,
               job.table, place);
}

template <class Team>
SAMEDRAW_TEAM void run_entry(Team& team, const UpdateJob& job, int index) {
  const int slot = job.slot_ids == nullptr ? job.truncated_slot : job.slot_ids[index];
  if (slot < 0) return;
  Request request(team, job.slots.slots[slot], job.slots.states[slot]);
  if (job.slot_ids == nullptr) {
    request.truncate(job.truncated_length);
  } else {
    const std::int64_t count = job.counts == nullptr ? job.token_ids.columns : job.counts[index];
    if (!request.finished() && (count < 0 || count > job.token_ids.columns))
      request.fail(Fault::bad_token);
    for (int i = 0; i < count && request.check_open(); ++i) {
      const int token = job.token_ids.row(index)[i];
      if (token < 0 || token >= job.slots.vocab_size) {
        request.fail(Fault::bad_token);
      } else {
        request.propose(token);
        request.accept();
      }
    }
  }
  team.once([&] { job.slots.states[slot] = request.state(); });
}

}  // namespace samedraw
