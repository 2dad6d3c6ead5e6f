// Sampling from vocabulary shards, and lockstep, with threads for ranks.
#include <gmock/gmock.h>

#include <cstdlib>

#include "dp/group/channel.h"
#include "samedraw/isa.h"
#include "sampling/row/draw.h"
#include "tests/dp/random_steps.h"

namespace samedraw::testing {
namespace {

using dp::Layout;
using ::testing::Each;
using ::testing::HasSubstr;

// SAMEDRAW_SHARD_SEEDS makes the run longer.
int num_seeds() {
  const char* given = std::getenv("SAMEDRAW_SHARD_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  return given == nullptr ? 10 : std::stoi(given);
}

void play(int ranks, Layout layout, int seed) {
  const auto work = [&](const GroupPtr& group) {
    SCOPED_TRACE(concat("seed ", seed, " on rank ", group->rank(), " of ", ranks));
    RandomSteps(group, layout, layout != Layout::vocab || seed % 2 == 0, seed).run(16, 4);
  };
  EXPECT_THAT(on_ranks(ranks, work), Each("")) << "seed " << seed;
}

TEST(Shards, EveryCellIsOneRunnersAtAnyNumberOfRanks) {
  const std::string_view usual = active_isa();
  const std::vector<std::string_view> isas = supported_isas();
  for (int seed = 0; seed < num_seeds() && !HasFailure(); ++seed) {
    set_isa(isas[seed % isas.size()]);
    for (const int ranks : {1, 2, 3, 4, 8}) play(ranks, Layout::vocab, 7 * seed + ranks);
  }
  set_isa(usual);
}

TEST(Lockstep, EveryCellIsOneRunnersWhenOwnersSample) {
  for (int seed = 0; seed < num_seeds() && !HasFailure(); ++seed)
    play(1 + seed % 4, seed % 3 == 0 ? Layout::rows : Layout::replicated, seed);
}

// One step of one request, on this rank's shard of `row`. Returns what the step sent.
dp::Traffic check_row(const GroupPtr& group, const SamplingParams& params,
                      const std::vector<float>& row) {
  const RunnerConfig config{.vocab_size = static_cast<int>(row.size()), .seed = 1};
  const int columns = config.vocab_size / group->size();
  Runner one(config);
  dp::ShardedRunner sharded(config, group, Layout::vocab, true);
  const dp::Traffic before = group->traffic();
  one.add_request("a", TokenIds{1}, params);
  sharded.add_request("a", TokenIds{1}, params);
  const float* shard = row.data() + std::int64_t{group->rank()} * columns;
  EXPECT_EQ(sharded.step({"a"}, {{shard, DType::float32, 1}, columns}).tolists(),
            one.step({"a"}, {row.data(), DType::float32, 1}).tolists());
  sharded.remove_request("a");
  const dp::Traffic& after = group->traffic();
  return {after.rounds - before.rounds, after.collectives - before.collectives,
          after.bytes - before.bytes};
}

std::vector<float> flat_row(int size) {
  Random random(0);
  std::vector<float> row(size);
  for (float& x : row) x = static_cast<float>(random.unit());
  return row;
}

TEST(Shards, TheCoveredRequestsSendTwoKibibytesARowAtMostInTwoCollectives) {
  using enum LogprobsMode;
  const std::vector<SamplingParams> covered = {
      {.temperature = 0, .logprobs = 20, .logprobs_mode = processed_logprobs},
      {.logprobs = 5, .logprobs_mode = tempered_logprobs, .return_entropy = true},
      {.top_p = 0.9,
       .min_p = 0.1,
       .frequency_penalty = 1,
       .logprobs = 50,
       .logprob_token_ids = {1, 2, 3}},
      {.top_k = 20000, .logprobs = 50, .keep_ties = true},
      {.min_p = 0.5, .logprobs = 5, .logprobs_mode = processed_logprobs},
      {.top_k = 64, .top_p = 0.9, .logprobs = 50, .dry_multiplier = 1, .typical_p = 0.5},
      {.top_k = 64,
       .logprobs = 2000,
       .logprobs_mode = processed_logits,
       .return_sampling_mask = true}};
  const std::vector<SamplingParams> moved = {
      {.top_k = 65, .top_p = 0.9},
      {.top_p = 0.9, .logprobs = 1, .logprobs_mode = processed_logprobs},
      {.top_p = 0.9, .return_sampling_mask = true},
      {.logprobs = -1},
      {.typical_p = 0.5}};
  const std::vector<float> row = flat_row(1 << 16);
  const auto work = [&](const GroupPtr& group) {
    for (const SamplingParams& params : covered) {
      const dp::Traffic sent = check_row(group, params, row);
      EXPECT_EQ(sent.rounds, 0);
      EXPECT_LE(sent.collectives, 2);
      EXPECT_LE(sent.bytes, 2048 * (group->size() - 1)) << &params - covered.data();
    }
    EXPECT_EQ(check_row(group, {.top_k = 50, .top_p = 0.9}, row).collectives, 1);
    for (const SamplingParams& params : moved) {
      const dp::Traffic sent = check_row(group, params, row);
      EXPECT_EQ(sent.collectives, 2);
      EXPECT_TRUE(group->rank() == 0 || sent.bytes > (4 << 16) / group->size())
          << &params - moved.data();
    }
  };
  for (const int ranks : {2, 8}) EXPECT_THAT(on_ranks(ranks, work), Each(""));
}

TEST(Shards, ListsAreMergedInPartsWhenThereAreManyRanks) {
  const std::vector<float> row = [] {
    std::vector<float> values = flat_row(130 * 64);
    std::fill(values.begin(), values.begin() + 64, -kInfinity);  // so that no bound rules keys out
    for (std::size_t id = 63; id < values.size(); id += 64) values[id] = -9;
    return values;
  }();
  const auto work = [&](const GroupPtr& group) {
    check_row(group, {.top_k = 64, .logprobs = 20}, row);
  };
  EXPECT_THAT(on_ranks(130, work), Each(""));
}

// Two tokens of shard 1 get scores that are a rounding apart, under a top that is in shard 0. Which
// of them wins under that top is often not the one that wins under the shard's own.
TEST(Shards, ScoresThatNearlyTieAreDecidedUnderTheRowsTop) {
  const auto work = [](const GroupPtr& group) {
    for (int seed = 0; seed < 300; ++seed) {
      const Noise noise(seed, 0);
      const auto noise_of = [&](int id) { return gumbel(noise.hash(id)); };
      const auto top = static_cast<float>(std::max(noise_of(2) - noise_of(0) - 0.01, 0.0));
      const std::vector<float> row = {top, -kInfinity, 0,
                                      static_cast<float>(noise_of(2) - noise_of(3))};
      check_row(group, {.top_p = seed % 2 == 0 ? 1 : 0.9999, .seed = seed}, row);
    }
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

// Logits that fall as the noise rises put every token on the frontier.
TEST(Shards, AFrontierThatDoesNotFitFailsItsRequestAlone) {
  const auto work = [](const GroupPtr& group) {
    for (const int live : {70, 128}) {  // too many for the row, and then for a shard
      std::vector<float> row(128, -kInfinity);
      for (int i = 0; i < live; ++i) {
        const int id = i / 2 + i % 2 * 64;
        row[id] = static_cast<float>(-0.01 * gumbel(Noise(5, 0).hash(id)));
      }
      dp::ShardedRunner runner({.vocab_size = 128}, group, Layout::vocab, true);
      runner.add_request("a", TokenIds{1}, {.top_p = 0.5, .seed = 5});
      runner.add_request("b", TokenIds{1}, {.top_p = 0.5, .seed = 6});
      const Lists lists =
          runner.step({"a", "b"}, {{&row[std::size_t{64} * group->rank()], DType::float32, 2}, 64})
              .tolists();
      EXPECT_THAT(lists.errors.at("a"), HasSubstr("too many tokens"));
      EXPECT_EQ(lists.sampled_token_ids[0].size(), 0);
      EXPECT_EQ(lists.sampled_token_ids[1].size(), 1);
    }
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(Shards, RanksWithOtherDraftsInATensorFailThatRequest) {
  const auto work = [](const GroupPtr& group) {
    dp::ShardedRunner runner({.vocab_size = 4}, group, Layout::vocab);
    for (const char* id : {"a", "b"}) runner.add_request(id, {}, {.temperature = 0});
    const std::array<float, 2> row = {};
    const std::array drafts = {group->rank(), 0};
    const Lists lists =
        runner
            .step({"a", "b"}, {{row.data(), DType::float32, 4}, 2},
                  {.draft_token_ids = {drafts.data(), 2, 1, 1}}, {.num_drafts = {1, 1}})
            .tolists();
    EXPECT_THAT(lists.errors.at("a"), HasSubstr("drifted apart"));
    EXPECT_EQ(lists.sampled_token_ids, (TokenLists{{}, {0, 0}}));
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(Shards, RanksWithOtherMasksFailThatRequest) {
  constexpr int kVocab = 40;
  const auto work = [](const GroupPtr& group) {
    dp::ShardedRunner runner({.vocab_size = kVocab}, group, Layout::vocab);
    const std::vector<ReqId> ids = {"first word", "last word", "padding", "none"};
    for (const ReqId& id : ids) runner.add_request(id.value_or(""), {}, {.temperature = 0});
    const std::array<float, kVocab> row = {};
    const std::array masks = {~1, -1, -1, ~1, -1, 0xff, -1, -1};
    const IntMatrix mask = group->rank() == 0 ? IntMatrix{masks.data(), 4, 2, 2} : IntMatrix{};
    const Lists lists =
        runner.step(ids, {{row.data(), DType::float32, 4}, kVocab / 2}, {mask}).tolists();
    EXPECT_THAT(lists.errors.at("first word"), HasSubstr("same tokens and masks"));
    EXPECT_EQ(lists.sampled_token_ids, (TokenLists{{}, {}, {0}, {0}}));
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(Lockstep, EveryRankFailsARequestWhoseDraftsDifferFromItsOwners) {
  const auto work = [](const GroupPtr& group) {
    dp::ShardedRunner runner({.vocab_size = 2}, group, Layout::replicated, true);
    runner.add_request("a", {}, {.temperature = 0});
    const std::array<float, 2> row = {};
    const int draft = group->rank();
    const Lists lists = runner
                            .step({"a"}, {{row.data(), DType::float32, 2}},
                                  {.draft_token_ids = {&draft, 1, 1, 1}}, {.num_drafts = {1}})
                            .tolists();
    EXPECT_TRUE(lists.errors.contains("a"));
    EXPECT_EQ(lists.sampled_token_ids[0], TokenIds());
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(Lockstep, ARankThatFailsWithinAStepDoesNotLeaveTheOthersWaiting) {
  for (const Layout layout : {Layout::replicated, Layout::vocab}) {
    const auto work = [=](const GroupPtr& group) {
      RunnerConfig config{.vocab_size = 2};
      if (group->rank() == 1)
        config.allocate_output = [](std::size_t) -> Buffer {
          throw std::runtime_error("no memory");
        };
      dp::ShardedRunner runner(config, group, layout, true);
      runner.add_request("a", {}, {.logprobs = 1});
      const std::array<float, 2> row = {};
      EXPECT_THAT([&] { runner.step({"a"}, {{row.data(), DType::float32, 1}, 2}); },
                  ::testing::ThrowsMessage<std::runtime_error>(
                      HasSubstr(group->rank() == 1 ? "no memory" : "rank 1 has not made")));
      group->channel().exchange("a later call", [](dp::Round& /*round*/) {});
    };
    EXPECT_THAT(on_ranks(3, work), Each(""));
  }
}

}  // namespace
}  // namespace samedraw::testing
