#include "samedraw/dp/merged_batch.h"

#include <algorithm>

#include "dp/group/channel.h"
#include "dp/merged/merged_changes.h"
#include "runner/checks.h"
#include "samedraw/limits.h"

namespace samedraw::dp {
namespace {

std::int64_t count_rows(const RankStep& step) {
  std::int64_t rows = std::ssize(step.req_ids);
  for (const TokenIds& drafts : step.draft_token_ids) rows += std::ssize(drafts);
  return rows;
}

void check_rows(const RankStep& step, std::optional<int> stride) {
  checked_draft_counts(view(step.req_ids), {step.draft_token_ids}, {});
  const std::int64_t rows = count_rows(step);
  if (stride && rows > *stride) refuse("the step has ", rows, " rows, but stride is ", *stride);
  const IntMatrix& grammar = step.grammar_bitmask;
  if (grammar.rows == 0 && grammar.columns == 0) return;
  if (grammar.rows != rows || grammar.columns <= 0 || (rows > 0 && grammar.data == nullptr)) {
    refuse("grammar_bitmask has shape [", grammar.rows, ", ", grammar.columns,
           "], but the step has ", rows, " rows: one for each entry of req_ids and each draft");
  }
}

ReceivedStep with_sparse_masks(const RankStep& step) {
  ReceivedStep sparse{step};
  const IntMatrix bitmask = std::exchange(sparse.grammar_bitmask, {});
  for (std::int64_t row = 0; row < bitmask.rows; ++row) {
    const std::span words(bitmask.row(row), bitmask.columns);
    if (std::ranges::any_of(words, [](std::int32_t word) { return word != -1; }))
      sparse.masks[row].assign(words.begin(), words.end());
  }
  return sparse;
}

// A logits processor cannot be sent to another rank, so its request is refused.
void refuse_processors(RankStep& step, OnError on_error) {
  std::erase_if(step.added, [&](const NewRequest& request) {
    if (request.params.logits_processors.empty()) return false;
    constexpr auto kCause =
        "logits_processors, which cannot travel: add it on the rank that samples";
    if (on_error == OnError::raise) refuse("request '", request.req_id, "' has ", kCause);
    step.refused[request.req_id] = concat("it has ", kCause);
    return true;
  });
}

// A few numbers about a rank's step, which every rank gets. From all ranks' outlines, each can tell
// when the sampling rank will find nothing wrong, and need not wait for its answer. That holds if
// no request is new, all drafts are in the vocabulary, and the ids that the ranks step or remove
// are exactly those that the runner holds.
struct Outline {
  std::uint64_t id_balance = 0;  // the sum of the hashes of those ids, less that of the runner's
  std::uint64_t new_requests = 0;
  std::uint64_t highest_draft = 0;
  std::uint64_t words_per_row = 0;  // of the grammar bitmask
  std::uint64_t vocab_size = 0;     // from the rank that samples

  static Outline of(const RankStep& step, Runner* runner) {
    Outline own{.new_requests = step.added.size() + step.refused.size(),
                .words_per_row = static_cast<std::uint64_t>(step.grammar_bitmask.columns)};
    const auto hash = [](std::string_view id) { return seed_for_request(0, id); };
    for (const OwnedReqId& id : step.req_ids) own.id_balance += id ? hash(*id) : 0;
    for (const std::string& id : step.removed) own.id_balance += hash(id);
    for (const TokenIds& drafts : step.draft_token_ids) {
      for (const std::uint32_t id : drafts)
        own.highest_draft = std::max<std::uint64_t>(own.highest_draft, id);
    }
    if (runner == nullptr) return own;
    const LockedRunner locked(*runner);
    own.vocab_size = locked.config().vocab_size;
    for (const std::string_view id : locked.req_ids()) own.id_balance -= hash(id);
    return own;
  }
};

bool cannot_fail(std::span<const Outline> outlines, std::uint64_t vocab_size) {
  std::uint64_t balance = 0;
  for (const Outline& outline : outlines) {
    if (outline.new_requests > 0 || outline.highest_draft >= vocab_size) return false;
    balance += outline.id_balance;
  }
  return balance == 0;
}

void check_widths(std::span<const Outline> outlines, int vocab_size) {
  const std::size_t words = words_for(vocab_size);
  for (std::size_t rank = 0; rank < outlines.size(); ++rank) {
    const std::uint64_t given = outlines[rank].words_per_row;
    if (given == 0 || given == words) continue;
    const std::string name = concat("rank ", rank, ": grammar_bitmask");
    if (given < words) refuse(name, " has ", given, " words a row, but must have at least ", words);
    check_is_packed(name, static_cast<std::int64_t>(given), vocab_size);
  }
}

// Adds a rank's rows to the batch. The rows of a request that has failed become idle ones.
void add_rows(MergedBatch& batch, const ReceivedStep& step, const RequestErrors& errors) {
  std::vector<OwnedReqId>& own = batch.req_ids_per_rank.emplace_back(step.req_ids);
  for (std::size_t i = 0; i < own.size(); ++i) {
    const TokenIds drafts = step.draft_token_ids.empty() ? TokenIds() : step.draft_token_ids[i];
    if (const OwnedReqId& id = own[i]; id && errors.contains(*id)) {
      batch.req_ids.resize(batch.req_ids.size() + 1 + drafts.size());
      batch.draft_token_ids.resize(batch.req_ids.size());
    } else {
      batch.req_ids.push_back(id);
      batch.draft_token_ids.push_back(drafts);
    }
  }
  const auto list_if_failed = [&](const std::string& id) {
    if (errors.contains(id) && std::ranges::find(own, id) == own.end()) own.emplace_back(id);
  };
  for (const NewRequest& request : step.added) list_if_failed(request.req_id);
  for (const auto& [id, cause] : step.refused) list_if_failed(id);
}

MergedBatch lay_out(std::span<const ReceivedStep> steps, std::span<const RequestErrors> errors,
                    std::optional<int> stride, int vocab_size) {
  MergedBatch batch{{}, {}, {}, {errors.begin(), errors.end()}, {}, words_for(vocab_size)};
  const bool masked = std::ranges::any_of(steps, [](auto& step) { return !step.masks.empty(); });
  const std::size_t words = masked ? batch.words_per_row : 0;
  for (std::size_t rank = 0; rank < steps.size(); ++rank) {
    const ReceivedStep& step = steps[rank];
    check_rows(step, stride);
    add_rows(batch, step, errors[rank]);
    const std::size_t rows = count_rows(step);
    const std::size_t padding = stride ? *stride - rows : 0;
    batch.req_ids.resize(batch.req_ids.size() + padding);
    batch.draft_token_ids.resize(batch.req_ids.size());
    const std::size_t first = batch.grammar_words.size();
    batch.grammar_words.resize(first + (rows + padding) * words, -1);
    for (const auto& [row, mask] : step.masks) {
      if (row >= rows || mask.size() < words)
        refuse<CorruptDataError>("the bitmask from rank ", rank, " does not fit its step");
      std::copy_n(mask.begin(), words, &batch.grammar_words[first + row * words]);
    }
  }
  return batch;
}

}  // namespace

std::optional<MergedBatch> gather_requests(Group& group, Runner* runner, const RankStep& step,
                                           std::optional<int> stride, int dst, OnError on_error) {
  const bool samples = group.rank() == dst;
  std::vector<ReceivedStep> steps(group.size());
  const std::vector<Payload> payloads =
      group.channel().exchange("gather_requests", [&](Round& round) {
        group.channel().check_rank("dst", dst);
        if (stride) check_range<LimitError>("stride", *stride, 0, kMaxRows / group.size());
        check_rows(step, stride);
        round.agree("dst", dst);
        round.agree("stride", stride);
        round.agree("on_error", on_error == OnError::fail ? "'fail'" : "'raise'");
        if (samples && runner == nullptr) refuse("gather_requests needs a runner on dst");
        ReceivedStep& own = steps[group.rank()] = with_sparse_masks(step);
        if (!samples) refuse_processors(own, on_error);
        Writer writer;
        writer.fixed(Outline::of(step, samples ? runner : nullptr));
        round.send_to_all({writer.bytes()});
        if (samples) return;
        write_value(writer, own);
        round.send(dst, {std::move(writer).bytes()});
      });
  std::vector<Outline> outlines;
  outlines.reserve(payloads.size());
  for (const Payload& payload : payloads)
    outlines.push_back(Reader(payload.host, "the outline of a step").fixed<Outline>());
  check_range("vocab_size", outlines[dst].vocab_size, 1, kMaxVocabSize);
  const auto vocab_size = static_cast<int>(outlines[dst].vocab_size);
  check_widths(outlines, vocab_size);

  std::optional<MergedBatch> batch;
  const auto merge = [&] {
    if (!samples) return;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (rank == dst) continue;
      steps[rank] = decode<ReceivedStep>(ByteSpan(payloads[rank].host).subspan(sizeof(Outline)),
                                         concat("the step from rank ", rank));
    }
    LockedRunner locked(*runner);
    MergedChanges changes(locked, steps, on_error);
    batch = lay_out(steps, changes.errors(), stride, locked.config().vocab_size);
    changes.apply();
  };
  if (on_error == OnError::raise && !cannot_fail(outlines, vocab_size)) {
    group.channel().exchange("the end of gather_requests", [&](Round& /*round*/) { merge(); });
    return batch;
  }
  try {
    merge();
  } catch (const std::exception& error) {
    group.abandon(error.what(), Status::failed);  // The others have gone on to their next call.
    throw;
  }
  return batch;
}

}  // namespace samedraw::dp
