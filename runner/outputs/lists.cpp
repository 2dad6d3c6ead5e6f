// Reads results from their arrays into plain data on the host.
#include <algorithm>
#include <bit>
#include <cmath>

#include "runner/outputs/manifest.h"
#include "samedraw/limits.h"
#include "samedraw/output.h"
#include "sampling/device/backend.h"
#include "sampling/jobs/columns.h"
#include "sampling/row/order.h"

namespace samedraw {
namespace {

ScoredTokens pairs(const std::int32_t* ids, const float* values, std::int64_t count) {
  ScoredTokens tokens(count);
  for (std::int64_t i = 0; i < count; ++i) tokens[i] = {ids[i], values[i]};
  return tokens;
}

// The tokens of a list that is best first, up to the first one that is masked.
ScoredTokens finite_pairs(const std::int32_t* ids, const float* values, int count) {
  const auto finite = [](float value) { return std::isfinite(value); };
  return pairs(ids, values, std::find_if_not(values, values + count, finite) - values);
}

int kept_size(const Table& table, const Place& place, const ReportOptions& report) {
  return report.max_kept > 0 ? std::clamp(table.num_kept[place.row], 0, report.max_kept) : 0;
}

// Adds a row's kept set to `ids`, and returns whether that set was cut.
bool append_kept_set(const Table& table, const Place& place, const ReportOptions& report,
                     int vocab_size, TokenIds& ids) {
  const int size = kept_size(table, place, report);
  if (size == 0) return false;
  const std::int32_t* cells = table.kept_ids + place.kept;
  if (report.is_kept_bitmap(size)) {
    const std::size_t end = ids.size() + size;
    ids.reserve(end);
    for (int first = 0; first < vocab_size; first += 32) {
      for (auto bits = static_cast<std::uint32_t>(cells[first / 32]); bits != 0; bits &= bits - 1) {
        const int id = first + std::countr_zero(bits);
        if (id < vocab_size && ids.size() < end) ids.push_back(id);
      }
    }
  } else {
    ids.insert(ids.end(), cells, cells + size);
  }
  return table.num_kept[place.row] > report.max_kept;
}

TokenLogprobs read_row(const Table& table, const Place& place, const ReportOptions& report,
                       int vocab_size) {
  const std::int64_t own = place.row * table.columns;
  TokenLogprobs token;
  token.token_id = table.ids[own];
  token.logprob = table.values[own];
  token.rank = table.ranks[place.row];
  const TopCells top(table, place, report);
  token.top = report.whole_vocab ? finite_pairs(table.vocab_ids + place.vocab,
                                                table.vocab_values + place.vocab, vocab_size)
                                 : finite_pairs(top.ids, top.values, report.top_n);
  token.named =
      pairs(table.named_ids + place.named, table.named_values + place.named, report.num_named);
  std::erase_if(token.named, [](const auto& pair) { return pair.first == kAbsentToken; });
  if (report.entropy) token.entropy = table.entropy[place.row];
  if (report.max_kept > 0) {
    token.kept_overflow =
        append_kept_set(table, place, report, vocab_size, token.kept_token_ids.emplace());
  }
  return token;
}

}  // namespace

std::string describe_fault(Fault fault, const std::string& error_message) {
  switch (fault) {
    case Fault::no_finite_logit:
      return "no token is left to sample: every logit is NaN or -inf";
    case Fault::nan_logits:
      return "the model gave NaN logits; on_nan='mask' would sample from the other tokens";
    case Fault::all_masked:
      return "no token is left to sample: the request's masks and edits removed them all";
    case Fault::processor_failed:
      return "a logits processor failed: " + error_message;
    case Fault::history_full:
      return "the history has reached max_model_len";
    case Fault::memory_limit:
      return "the history has reached the length that memory_limit allows this request";
    case Fault::failed_by_caller:
      return error_message;
    case Fault::not_prepared:
      return "the history has no room: call prepare before each replay of a captured step";
    case Fault::bad_token:
      return "append was given a token id outside the vocabulary, or a count outside its row";
    case Fault::ranks_differ:
      return "the ranks have drifted apart: they have not made the same calls with the same "
             "tokens and masks, or a message between them is damaged";
    case Fault::frontier_full:
      return "too many tokens of this row could be drawn for its shards to send them all: add the "
             "request again with another seed";
    default:
      return "unknown fault";
  }
}

std::vector<std::optional<TokenLogprobs>> Scores::tolists(const Event& ready) const {
  const Buffer host = on_host(*backend, buffer, shape.bytes(), ready);
  const Table table = shape.at(host.get());
  std::vector<std::optional<TokenLogprobs>> tokens(shape.rows);
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    // Rank 0 is a row that was not scored, unless its logits had a NaN.
    if (table.ranks[row] != 0 || std::isnan(table.values[row * table.columns]))
      tokens[row] = read_row(table, Place{}.after(row, report, vocab_size), report, vocab_size);
  }
  return tokens;
}

KeptLists Output::kept_lists() const {
  const Buffer host = on_host(*backend, buffer, manifest->bytes(), ready);
  const Table table = manifest->table_at(host.get());
  std::size_t total = 0;
  manifest->for_each_row([&](const Place& place, const ReportOptions& report) {
    total += kept_size(table, place, report);
  });
  KeptLists kept;
  kept.token_ids.reserve(total);
  manifest->for_each_row([&](const Place& place, const ReportOptions& report) {
    kept.overflow.push_back(
        append_kept_set(table, place, report, manifest->vocab_size, kept.token_ids));
    kept.offsets.push_back(std::ssize(kept.token_ids));
  });
  return kept;
}

Lists Output::tolists() const {
  const Buffer host = on_host(*backend, buffer, manifest->bytes(), ready);
  const Outcomes outcomes = manifest->outcomes_at(host.get());
  const Table table = manifest->table_at(host.get());
  const int vocab_size = manifest->vocab_size;
  Lists lists;
  lists.req_ids.reserve(manifest->entries.size());
  lists.sampled_token_ids.reserve(manifest->entries.size());
  lists.logprobs.reserve(manifest->entries.size());
  for (std::size_t i = 0; i < manifest->entries.size(); ++i) {
    const Manifest::Entry& entry = manifest->entries[i];
    if (!entry.request) continue;
    const RequestInfo& request = *entry.request;
    const int count = std::clamp(outcomes.num_sampled[i], 0, entry.rows);
    const std::int32_t* tokens = outcomes.token_ids + i * outcomes.max_tokens;
    lists.req_ids.push_back(request.id);
    lists.sampled_token_ids.emplace_back(tokens, tokens + count);
    lists.finish_reasons.push_back(outcomes.finish[i]);
    lists.num_nans.push_back(outcomes.num_nans[i]);
    if (outcomes.finish[i] == FinishReason::error)
      lists.errors[request.id] = describe_fault(outcomes.fault[i], request.error_message);

    auto& logprobs = lists.logprobs.emplace_back();
    if (request.report.logprobs) {
      logprobs.emplace(count);
      for (int row = 0; row < count; ++row) {
        (*logprobs)[row] =
            read_row(table, entry.place.after(row, request.report, vocab_size, table.columns),
                     request.report, vocab_size);
      }
    }
    if (request.prompt_scores && count > 0 && outcomes.output_start[i] == 0) {
      auto& prompt = lists.prompt_logprobs[request.id] = request.prompt_scores->tolists(ready);
      prompt.insert(prompt.begin(), request.prompt_length - prompt.size(), std::nullopt);
    }
  }
  return lists;
}

}  // namespace samedraw
