// Scoring from vocabulary shards, with threads for ranks.
#include "samedraw/dp/score.h"

#include <gmock/gmock.h>

#include <numeric>

#include "tests/dp/ranks.h"

namespace samedraw::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;

Scores score_shard(const GroupPtr& group, const std::vector<int>& widths, Logits logits,
                   const TokenIds& tokens, const ScoreOptions& options = {}) {
  const int first = std::accumulate(widths.begin(), widths.begin() + group->rank(), 0);
  logits.data = static_cast<const float*>(logits.data) + first;
  return dp::score(*group, {.vocab_size = kVocabSize}, {&logits, 1}, widths[group->rank()], tokens,
                   options);
}

TEST(DpScore, GivesTheWholeRowsBitsAtAnyWidths) {
  const Rows rows({1, 2, 3});
  const Logits logits = rows.logits();
  const TokenIds tokens = {36, -100, 0};
  const std::vector<double> temperatures = {0.7, 1, 3};
  const TokenIds kept = {36, 2, -1, 17, 5, 0, 30};
  const std::vector<std::int64_t> offsets = {0, 4, 4, 7};
  const std::vector<std::int64_t> one_set = {0, 4, 4, 4};
  const TokenIds own = {36, -1, 99, 99, 0, 17};
  const ScoreOptions newer{.kept_token_ids = kept,
                           .kept_offsets = one_set,
                           .own_named_ids = own,
                           .entropy_over = EntropyOver::vocabulary};
  for (const ScoreOptions& options : {ScoreOptions{}, newer, ScoreOptions{temperatures, 9, {4, 35}},
                                      ScoreOptions{temperatures, 2, {}, kept, offsets}}) {
    const auto whole = score({.vocab_size = kVocabSize}, {&logits, 1}, tokens, options).tolists();
    for (const auto& widths : std::vector<std::vector<int>>{{37}, {19, 18}, {1, 0, 30, 6}}) {
      const auto errors = on_ranks(static_cast<int>(widths.size()), [&](const GroupPtr& group) {
        EXPECT_EQ(score_shard(group, widths, logits, tokens, options).tolists(), whole);
      });
      EXPECT_THAT(errors, Each(""));
    }
  }
}

TEST(DpScore, RanksWithDifferentTokensAllGetAnError) {
  const Rows rows({1});
  const auto errors = on_ranks(2, [&](const GroupPtr& group) {
    score_shard(group, {19, 18}, rows.logits(), {group->rank()});
  });
  EXPECT_THAT(errors, Each(HasSubstr("token_ids")));
}

}  // namespace
}  // namespace samedraw::testing
