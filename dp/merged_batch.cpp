#include "dp/merged_batch.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "dp/params_wire.h"
#include "runner/stored_request.h"
#include "sampling/limits.h"

namespace samedraw::dp {
namespace {

std::int64_t count_rows(const RankStep& step) {
  std::int64_t rows = std::ssize(step.req_ids);
  for (const TokenIds& drafts : step.draft_token_ids) rows += std::ssize(drafts);
  return rows;
}

void check_rows(const RankStep& step, std::optional<int> stride) {
  if (!step.draft_token_ids.empty() && step.draft_token_ids.size() != step.req_ids.size()) {
    refuse("drafts are given for ", step.draft_token_ids.size(), " requests, but req_ids has ",
           step.req_ids.size());
  }
  for (std::size_t i = 0; i < step.draft_token_ids.size(); ++i) {
    check_range("a request's number of drafts", std::ssize(step.draft_token_ids[i]), 0,
                step.req_ids[i] ? kMaxDrafts : 0);
  }
  if (stride && count_rows(step) > *stride) {
    refuse("the step has ", count_rows(step), " rows, but stride is ", *stride);
  }
}

// Follows a runner's requests through the ranks' changes without making them.
class Rehearsal {
 public:
  explicit Rehearsal(const Runner& runner) : runner_(runner), size_(runner.size()) {}

  void remove(const RankStep& step) {
    for (const std::string& id : step.removed) {
      check_known(id);
      changed_[id] = false;
      --size_;
    }
  }

  void add(const RankStep& step) {
    const RunnerConfig& config = runner_.config();
    for (const NewRequest& request : step.added) {
      check_new(request.req_id, contains(request.req_id), size_++, config);
      try {
        check_request(config, request.prompt_token_ids.size(), request.params,
                      request.output_token_ids);
      } catch (const std::invalid_argument& error) {
        refuse("cannot add request '", request.req_id, "': ", error.what());
      }
      changed_[request.req_id] = true;
    }
  }

  void step(const RankStep& step) {
    for (const OwnedReqId& id : step.req_ids) {
      if (!id) continue;
      check_known(*id);
      if (!stepped_.insert(*id).second) refuse("request '", *id, "' is repeated in req_ids");
    }
    for (const TokenIds& drafts : step.draft_token_ids) {
      check_token_ids("draft_token_ids", drafts, runner_.config().vocab_size);
    }
  }

 private:
  [[nodiscard]] bool contains(std::string_view id) const {
    const auto found = changed_.find(id);
    return found == changed_.end() ? runner_.contains(id) : found->second;
  }

  void check_known(std::string_view id) const {
    if (!contains(id)) refuse_unknown(id);
  }

  const Runner& runner_;
  int size_;
  std::unordered_map<std::string_view, bool> changed_;
  std::unordered_set<std::string_view> stepped_;
};

void apply_changes(Runner& runner, std::span<const RankStep> steps) {
  Rehearsal rehearsal(runner);
  for (const auto phase : {&Rehearsal::remove, &Rehearsal::add, &Rehearsal::step}) {
    for (std::size_t rank = 0; rank < steps.size(); ++rank) {
      try {
        (rehearsal.*phase)(steps[rank]);
      } catch (const std::invalid_argument& error) {
        refuse("in the requests of rank ", rank, ": ", error.what());
      }
    }
  }
  for (const RankStep& step : steps) {
    for (const std::string& id : step.removed) runner.remove_request(id);
  }
  for (const RankStep& step : steps) {
    for (const NewRequest& request : step.added) {
      runner.add_request(request.req_id, request.prompt_token_ids, request.params,
                         request.output_token_ids);
    }
  }
}

MergedBatch lay_out(std::span<const RankStep> steps, std::optional<int> stride) {
  MergedBatch batch;
  for (const RankStep& step : steps) {
    check_rows(step, stride);
    batch.req_ids_per_rank.push_back(step.req_ids);
    std::copy(step.req_ids.begin(), step.req_ids.end(), std::back_inserter(batch.req_ids));
    std::copy(step.draft_token_ids.begin(), step.draft_token_ids.end(),
              std::back_inserter(batch.draft_token_ids));
    if (stride) batch.req_ids.resize(batch.req_ids.size() + (*stride - count_rows(step)));
    batch.draft_token_ids.resize(batch.req_ids.size());
  }
  return batch;
}

}  // namespace

Bytes write_step(const RankStep& step) {
  Writer writer;
  writer.number(step.req_ids.size());
  for (const OwnedReqId& id : step.req_ids) {
    writer.number(id ? 1 : 0);
    if (id) writer.text(*id);
  }
  writer.number(step.draft_token_ids.size());
  for (const TokenIds& drafts : step.draft_token_ids) writer.array<std::int32_t>(drafts);
  writer.number(step.removed.size());
  for (const std::string& id : step.removed) writer.text(id);
  writer.number(step.added.size());
  for (const NewRequest& request : step.added) {
    if (!request.params.logits_processors.empty()) {
      refuse("request '", request.req_id,
             "' has logits_processors, which cannot travel: add it on the rank that samples");
    }
    writer.text(request.req_id);
    writer.array<std::int32_t>(request.prompt_token_ids);
    write_params(writer, request.params);
    writer.array<std::int32_t>(request.output_token_ids);
  }
  return std::move(writer).bytes();
}

RankStep read_step(ByteSpan bytes, std::string_view subject) {
  Reader reader(bytes, subject);
  RankStep step;
  step.req_ids.resize(reader.count("the number of entries"));
  for (OwnedReqId& id : step.req_ids) {
    if (reader.flag("the mark of an idle row")) id = reader.text("the length of a request id");
  }
  step.draft_token_ids.resize(reader.count("the number of lists of drafts"));
  for (TokenIds& drafts : step.draft_token_ids) {
    drafts = reader.array<std::int32_t>("a request's number of drafts");
  }
  step.removed.resize(reader.count("the number of removals"));
  for (std::string& id : step.removed) id = reader.text("the length of a request id");
  for (std::size_t left = reader.count("the number of arrivals"); left > 0; --left) {
    step.added.push_back({std::string(reader.text("the length of a request id")),
                          reader.array<std::int32_t>("a prompt's length"), read_params(reader),
                          reader.array<std::int32_t>("an output's length")});
  }
  reader.finish();
  return step;
}

std::optional<MergedBatch> gather_requests(Group& group, Runner* runner, const RankStep& step,
                                           std::optional<int> stride, int dst) {
  const std::vector<Parcel> parcels = group.exchange("gather_requests", [&](Round& round) {
    group.check_rank("dst", dst);
    if (stride) check_range("stride", *stride, 0, kMaxRows / group.size());
    check_rows(step, stride);
    round.agree("dst", dst);
    round.agree("stride", stride ? std::to_string(*stride) : "none");
    if (group.rank() != dst) return round.send(dst, {write_step(step)});
    if (runner == nullptr) refuse("gather_requests needs a runner on dst");
  });
  std::optional<MergedBatch> batch;
  group.exchange("the end of gather_requests", [&](Round& /*round*/) {
    if (group.rank() != dst) return;
    std::vector<RankStep> steps(group.size());
    for (int rank = 0; rank < group.size(); ++rank) {
      steps[rank] =
          rank == dst ? step : read_step(parcels[rank].host, concat("the step from rank ", rank));
    }
    batch = lay_out(steps, stride);
    apply_changes(*runner, steps);
  });
  return batch;
}

}  // namespace samedraw::dp
