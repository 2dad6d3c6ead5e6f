// Checks of a call's arguments that several calls share, within a runner and across ranks.
#pragma once

#include "samedraw/runner.h"

namespace samedraw {

// The fewest digits that tell `x` from every other double.
std::string exact_text(double x);

// Refuses an id outside [0, vocab_size), other than `filler`.
void check_token_ids(std::string_view name, std::span<const std::int32_t> ids, int vocab_size,
                     std::optional<int> filler = {});

[[noreturn]] void refuse_unknown(std::string_view req_id);
// Refuses to add a request that is `present` already, or to a runner whose `size` is at its limit.
void check_new(std::string_view req_id, bool present, int size, const RunnerConfig& config);

// Refuses a request that a runner with this configuration cannot hold.
void check_request(const RunnerConfig& config, std::size_t prompt_length,
                   const SamplingParams& params, std::span<const std::int32_t> output);

// Refuses a list that does not have an element for each row of logits.
void check_count(const char* name, std::size_t count, std::int64_t rows);

// Refuses a view that cannot hold rows of `vocab_size` logits.
void check_logits(const Logits& logits, int vocab_size);
// Refuses a matrix that has cells and a null pointer.
void check_has_data(const char* name, const IntMatrix& matrix);
// Refuses a bitmask so wide that it must hold a number for each token, and not a bit.
void check_is_packed(std::string_view name, std::int64_t columns, int vocab_size);
// Refuses a bitmask that does not cover `rows` rows of the vocabulary. An absent one passes.
void check_bitmask(const IntMatrix& grammar, std::int64_t rows, int vocab_size);

// Each entry's number of drafts, or nothing if `options` has none. Refuses drafts that do not go
// with `req_ids`, and ids outside `vocab_size` if that is given.
std::vector<int> checked_draft_counts(const std::vector<ReqId>& req_ids,
                                      const PrepareOptions& options, std::optional<int> vocab_size);

}  // namespace samedraw
