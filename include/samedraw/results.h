// Results as arrays on the device that computed them. `Lists` has the same as plain data on the
// host.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "samedraw/host_device.h"

namespace samedraw {

enum class LogprobsMode : std::uint8_t {
  raw_logprobs,
  raw_logits,
  tempered_logprobs,
  processed_logprobs,
  processed_logits,
};

inline constexpr std::array<std::string_view, 5> kLogprobsModeNames = {
    "raw_logprobs", "raw_logits", "tempered_logprobs", "processed_logprobs", "processed_logits"};

enum class FinishReason : std::int32_t { none, stop, length, repetition, error };

inline constexpr std::array<std::string_view, 5> kFinishReasonNames = {"", "stop", "length",
                                                                       "repetition", "error"};

// Why a request ended with `FinishReason::error`.
enum class Fault : std::int32_t {
  none,
  no_finite_logit,
  all_masked,
  processor_failed,
  history_full,
  not_prepared,
  bad_token,
  failed_by_caller,
  memory_limit,
  ranks_differ,
  frontier_full,
  nan_logits,
};

// A kept set of up to so many tokens is always stored as their ids, best first.
inline constexpr int kMostOrderedKept = 4096;

// What to report about a token.
struct ReportOptions {
  bool logprobs = false;  // the token's own value and rank; everything below needs it
  LogprobsMode mode = LogprobsMode::raw_logprobs;
  bool whole_vocab = false;
  bool entropy = false;
  int top_n = 0;
  int num_named = 0;
  int max_kept = 0;
  // Whether a longer kept set than `kMostOrderedKept` is stored as a bitmap of the vocabulary, with
  // token i in bit i % 32 of cell i / 32.
  bool kept_bitmaps = false;

  [[nodiscard]] SAMEDRAW_INLINE bool is_kept_bitmap(int num_kept) const {
    return kept_bitmaps && num_kept > kMostOrderedKept;
  }
  // A row's cells of `Table::kept_ids`.
  [[nodiscard]] SAMEDRAW_INLINE int kept_cells(int vocab_size) const {
    if (!kept_bitmaps) return max_kept;
    return vocab_size > 32 * kMostOrderedKept ? (vocab_size + 31) / 32 : kMostOrderedKept;
  }

  // Whether the top n is too wide for a table with so many columns.
  [[nodiscard]] SAMEDRAW_INLINE bool has_flat_top(int columns) const {
    return top_n > 0 && top_n >= columns;
  }
};

// clang-format off
// The arrays of a `Table`, in the order that they lie in memory, and in a saved output.
// X(type, name, how many cells a row has, whether they are token ids, a cell that reports nothing)
#define SAMEDRAW_TABLE_COLUMNS(X) \
  /* The token itself, then the top n. */ \
  X(std::int32_t, ids, table_width, true, 0) \
  X(float, values, table_width, false, -__builtin_huge_valf()) \
  /* The token's rank, which is 0 for a row that reports nothing. */ \
  X(std::int32_t, ranks, one, false, 0) \
  X(float, entropy, one_if_entropy, false, 0) \
  /* The size of the whole kept set. */ \
  X(std::int32_t, num_kept, one_if_kept, false, 0) \
  /* Flat arrays, reached through a `Place`. */ \
  X(std::int32_t, named_ids, named, true, 0) \
  X(float, named_values, named, false, -__builtin_huge_valf()) \
  X(std::int32_t, vocab_ids, vocab, true, 0) \
  X(float, vocab_values, vocab, false, -__builtin_huge_valf()) \
  /* Ids, or a bitmap: see `ReportOptions::kept_bitmaps`. `Output::kept_lists` reads either. */ \
  X(std::int32_t, kept_ids, kept, true, 0) \
  /* A top n that is wider than the table. `Output::table` moves it into the table. */ \
  X(std::int32_t, top_ids, top, true, 0) \
  X(float, top_values, top, false, -__builtin_huge_valf())

// The same for `Outcomes`, where a row is an entry of the step.
#define SAMEDRAW_OUTCOME_COLUMNS(X) \
  X(std::int32_t, token_ids, table_width, true, 0) \
  X(std::int32_t, num_sampled, one, false, 0) \
  X(std::int32_t, num_nans, one, false, 0) \
  /* The output's length before the step. */ \
  X(std::int32_t, output_start, one, false, 0) \
  X(FinishReason, finish, one, false, 0) \
  X(Fault, fault, one, false, 0)
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): a type
#define SAMEDRAW_POINTER(type, name, ...) type* name;

// Results by row of logits. All arrays are null if no row asks for logprobs, and `entropy` and
// `num_kept` are null if none asks for those.
struct Table {
  int columns;  // of `ids` and `values`
  SAMEDRAW_TABLE_COLUMNS(SAMEDRAW_POINTER)
};

// Results by entry of a step.
struct Outcomes {
  int max_tokens;  // columns of `token_ids`
  SAMEDRAW_OUTCOME_COLUMNS(SAMEDRAW_POINTER)
};

#undef SAMEDRAW_POINTER

// Where a row's results go in a `Table`.
struct Place {
  std::int64_t row = 0;
  std::int64_t named = 0;
  std::int64_t vocab = 0;
  std::int64_t kept = 0;
  std::int64_t top = 0;

  // The place `rows` rows further on, when those rows ask for the same. `columns` is the table's,
  // and matters only if the top n may be wider.
  [[nodiscard]] SAMEDRAW_INLINE Place after(std::int64_t rows, const ReportOptions& report,
                                            int vocab_size, int columns = INT32_MAX) const {
    return {row + rows, named + rows * report.num_named,
            vocab + (report.whole_vocab ? rows * vocab_size : 0),
            kept + rows * report.kept_cells(vocab_size),
            top + (report.has_flat_top(columns) ? rows * report.top_n : 0)};
  }
};

// The sizes of a `Table`'s arrays. Every cell is 4 bytes.
struct TableShape {
  std::int64_t rows = 0;
  int columns = 0;  // 0 if no row reports anything
  bool entropy = false;
  // The lengths of the flat arrays.
  std::int64_t named = 0;
  std::int64_t vocab = 0;
  std::int64_t kept = 0;
  std::int64_t top = 0;

  // A step's table is widened for a top n up to this. A larger one that does not fit goes in the
  // flat arrays, so that it does not widen the other requests' rows.
  static constexpr int kWidestTopN = 1024;

  // For rows that all ask for the same, whose top n is in the table however large it is.
  static TableShape uniform(std::int64_t rows, const ReportOptions& report, int vocab_size);
  // Makes room for `count` more rows, and returns the place of the first.
  Place add_rows(std::int64_t count, const ReportOptions& report, int vocab_size);
  // The place after the last row.
  [[nodiscard]] Place end() const { return {rows, named, vocab, kept, top}; }
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] Table at(std::byte* base) const;
  bool operator==(const TableShape&) const = default;
};

}  // namespace samedraw
