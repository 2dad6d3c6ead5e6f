#include "dp/sharded/sharded_batch.h"

#include "runner/checks.h"

namespace samedraw::dp {

std::string describe(const std::vector<ReqId>& req_ids) {
  std::string text = std::to_string(req_ids.size()) + " entries [";
  for (const ReqId& id : req_ids) {
    if (&id != req_ids.data()) text += ", ";
    if (id) {
      text.append("'").append(*id).append("'");
    } else {
      text += "None";
    }
  }
  return text + "]";
}

ShardedBatch::ShardedBatch(const Group& group, Layout layout, const Owners& all_owners,
                           const std::vector<ReqId>& req_ids, const PrepareOptions& options,
                           const LockedRunner& runner)
    : layout(layout),
      owners(req_ids.size(), kNoOwner),
      requests_of(group.size()),
      rows_of(group.size()),
      rank_(group.rank()),
      plans_(req_ids.size()) {
  std::vector<int> draft_counts =
      checked_draft_counts(req_ids, options, runner.config().vocab_size);
  draft_counts.resize(req_ids.size());
  Writer drafts_written;
  for (std::size_t i = 0; i < req_ids.size(); ++i) {
    const ReqId& id = req_ids[i];
    const int drafts = draft_counts[i];
    if (id && layout == Layout::vocab) plans_[i] = shard_plan_for(runner.slot(*id));
    if (id && plans_[i].method == ShardMethod::owner) {
      const int owner = owners[i] = all_owners.of(*id);
      ++requests_of[owner];
      for (int row = 0; row <= drafts; ++row) rows_of[owner].push_back(rows + row);
    }
    rows += 1 + drafts;
    const bool listed = drafts > 0 && !options.draft_token_ids.empty();
    drafts_on_device = drafts_on_device || (drafts > 0 && !listed);
    drafts_written.number(drafts);
    if (listed) drafts_written.array<std::int32_t>(options.draft_token_ids[i]);
  }
  const std::optional<int> width = options.logprobs_width;
  claims_ = {{"req_ids", describe(req_ids)},
             {"the drafts", std::to_string(rows - std::ssize(req_ids)) + " with digest " +
                                digest(drafts_written.bytes())},
             {"logprobs_width", width ? std::to_string(*width) : "none"}};
}

void ShardedBatch::prepare(LockedRunner& runner, const std::vector<ReqId>& req_ids,
                           const PrepareOptions& options, bool flat_top_n, bool for_graphs) {
  whole = runner.prepare(req_ids, options, flat_top_n);
  capturable = for_graphs && !moves_rows() && whole->manifest->shape.top == 0;
  messages = StepMessages(*this, plans_);
  if (capturable)
    messages.make_room_for_any(*this, divide_up(runner.config().max_num_reqs, rows_of.size()));
  if (requests_of[rank_] > 0 || (capturable && layout == Layout::replicated)) pick_own(runner);
}

// With replicated logits, other ranks' entries stay in the part as idle rows, so that the logits
// need no copy.
void ShardedBatch::pick_own(LockedRunner& runner) {
  const bool in_place = layout == Layout::replicated;
  std::vector<bool> owned(owners.size());
  for (std::size_t i = 0; i < owners.size(); ++i) owned[i] = owners[i] == rank_;
  own = runner.prepare_part(*whole, owned, in_place);
  int next = 0;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (!owned[i] && !in_place) continue;
    messages.entries[i].own_place = own->manifest->entries[next].place;
    messages.entries[i].own_index = next++;
  }
}

bool ShardedBatch::moves_rows() const {
  return layout == Layout::vocab &&
         std::ranges::any_of(requests_of, [](std::size_t count) { return count > 0; });
}

Logits ShardedBatch::whole_logits(const RankLogits& logits) const {
  static constexpr float kUnread = 0;
  return {&kUnread, logits.dtype, rows, 0};
}

RunOptions ShardedBatch::whole_options(RunOptions options) const {
  if (layout == Layout::rows) options.grammar_bitmask = {};
  return options;
}

void ShardedBatch::agree(Round& round) const {
  for (const Claim& claim : claims_) round.agree(claim.name, claim.value);
}

void ShardedBatch::check_run(const Group& group, Round& round, const RankLogits& logits,
                             const RunOptions& options) const {
  if (std::ssize(rows_of) != group.size()) refuse("this batch is for another group");
  const bool only_own = layout == Layout::rows;
  const std::int64_t needed = only_own ? std::ssize(rows_of[group.rank()]) : rows;
  const auto check = [&](const char* name, std::int64_t given) {
    if (given == needed) return;
    refuse(name, " has ", given, " rows, but layout '",
           kLayoutNames[static_cast<std::size_t>(layout)], "' needs ", needed, ": one for each ",
           only_own ? "request that this rank owns" : "entry of req_ids",
           " and each of its drafts");
  };
  check("logits", logits.rows);
  const IntMatrix& grammar = options.grammar_bitmask;
  if (grammar.rows > 0 || grammar.columns > 0) check("grammar_bitmask", grammar.rows);
  if (drafts_on_device && options.draft_token_ids.rows != std::ssize(owners)) {
    refuse("draft_token_ids has ", options.draft_token_ids.rows, " rows, but req_ids has ",
           owners.size());
  }
  agree(round);
  round.agree("commit", options.commit);
}

}  // namespace samedraw::dp
