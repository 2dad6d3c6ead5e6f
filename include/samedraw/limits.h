// The sizes that samedraw accepts. Anything larger is refused at the call that brings it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace samedraw {

// 2^22 tokens of mass 2^40 each still sum within 63 bits.
inline constexpr int kMaxVocabSize = 1 << 22;
inline constexpr int kMaxRequests = 1 << 20;
// Rows of logits in one step, drafts and idle rows included.
inline constexpr int kMaxRows = 1 << 22;
inline constexpr int kMaxDrafts = 1 << 10;
inline constexpr int kMaxModelLen = 1 << 28;
// Ids in any one list of a request's parameters.
inline constexpr int kMaxListSize = 1 << 22;
// Tokens in a watermark's context.
inline constexpr int kMaxContextWidth = 64;
// For `RunnerConfig::memory_limit`.
inline constexpr std::size_t kDefaultMemoryLimit = std::size_t{1} << 30;

// A token with this id is not scored: its logprob, rank and entropy are 0.
inline constexpr std::int32_t kIgnoredToken = -100;
// Fills a list of named or kept tokens up to the length of the other rows' lists.
inline constexpr std::int32_t kPaddingToken = -1;
// Fills a list of named tokens in the table of a prompt's scores. `Lists` leaves these out.
inline constexpr std::int32_t kAbsentToken = -2;

}  // namespace samedraw
