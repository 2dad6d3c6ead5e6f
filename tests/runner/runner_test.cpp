// The runner through its C++ interface.
#include "samedraw/runner.h"

#include <gmock/gmock.h>

#include <cfenv>
#include <cmath>
#include <numeric>
#include <thread>

#include "runner/outputs/manifest.h"
#include "samedraw/limits.h"
#include "samedraw/stateless.h"
#include "tests/runner/workload.h"

namespace samedraw {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pair;

// The message of the std::invalid_argument that `call` throws.
std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "accepted";
}

void expect_refused(const char* part, const std::function<void()>& call) {
  EXPECT_THAT(refusal(call), testing::HasSubstr(part));
}

TEST(Watermark, IsDetectedInTheRequestsThatHaveIt) {
  const std::vector<float> rows(200);
  for (const WatermarkScheme scheme : {WatermarkScheme::vllm, WatermarkScheme::sglang}) {
    const Watermark watermark{.key = 7, .scheme = scheme};
    Runner runner({.vocab_size = 100, .seed = 1, .watermark = watermark});
    runner.add_request("marked", TokenIds{1}, {});
    runner.add_request("bare", TokenIds{1}, {.watermark = false});
    for (int i = 0; i < 40; ++i)
      runner.step({"marked", "bare"}, {rows.data(), DType::float32, 2, 100});
    const Detection found = watermark.detect(runner.output_token_ids("marked"), TokenIds{1});
    EXPECT_EQ(found.num_contexts, 40);
    EXPECT_LT(found.p_value, 1e-20);
    EXPECT_GT(watermark.detect(runner.output_token_ids("bare")).p_value, 0.01);
  }
  const Watermark wide{.context_width = kMaxContextWidth + 1};
  expect_refused("context_width", [&] { Runner({.vocab_size = 9, .watermark = wide}); });
  expect_refused("context_width", [&] { static_cast<void>(wide.detect({})); });
}

TEST(Runner, ReportsTokensLogprobsAndWhyARequestEnded) {
  Runner runner({.vocab_size = 3, .eos_token_ids = {2}});
  runner.add_request("a", TokenIds{0}, {.temperature = 0, .max_tokens = 1, .logprobs = 2});
  runner.add_request("b", TokenIds{0}, {.allowed_token_ids = TokenIds{2}});
  runner.add_request("c", TokenIds{0}, {});
  // The fourth column is padding.
  const std::vector<float> rows = {std::log(1.0F),
                                   std::log(5.0F),
                                   std::log(2.0F),
                                   99,
                                   0,
                                   0,
                                   0,
                                   0,
                                   9,
                                   9,
                                   0,
                                   99,
                                   NAN,
                                   NAN,
                                   NAN,
                                   99};
  const Lists lists =
      runner.step({"a", {}, "b", "c"}, {rows.data(), DType::float32, 4, 4}).tolists();

  EXPECT_EQ(lists.req_ids, (std::vector<std::string>{"a", "b", "c"}));
  EXPECT_EQ(lists.sampled_token_ids, (TokenLists{{1}, {2}, {}}));
  EXPECT_EQ(lists.finish_reasons,
            (std::vector{FinishReason::length, FinishReason::stop, FinishReason::error}));
  EXPECT_EQ(lists.num_nans, (std::vector{0, 0, 3}));
  EXPECT_TRUE(lists.errors.contains("c"));
  EXPECT_THAT(lists.logprobs[0]->at(0).top,
              ElementsAre(Pair(1, FloatNear(std::log(5 / 8.0F), 1e-6F)),
                          Pair(2, FloatNear(std::log(2 / 8.0F), 1e-6F))));
  EXPECT_FALSE(lists.logprobs[1].has_value());
}

TEST(Runner, RefusesABadCallAndChangesNothing) {
  const Workload work(200, 2);
  Runner runner = work.runner({.max_num_reqs = 2});
  expect_refused("already", [&] { runner.add_request("0", {}, {}); });
  expect_refused("full", [&] { runner.add_request("2", {}, {}); });
  expect_refused("unknown", [&] { runner.step({"0", "x"}, work.logits()); });
  expect_refused("repeated", [&] { runner.step({"0", "0"}, work.logits()); });
  expect_refused("rows", [&] { runner.step({"0"}, work.logits()); });
  expect_refused("no data", [&] { runner.step(work.ids(), {nullptr, DType::float32, 2, 200}); });
  expect_refused("stride",
                 [&] { runner.step(work.ids(), {work.logits().data, DType::float32, 2, 199}); });
  expect_refused("prepare", [&] { runner.run(nullptr, work.logits()); });
  expect_refused("another", [&] { runner.run(work.runner().prepare(work.ids()), work.logits()); });
  expect_refused("output_len", [&] { runner.truncate("0", 1); });
  Runner untouched = work.runner();
  EXPECT_EQ(work.generate(runner, 3), work.generate(untouched, 3));
}

TEST(Runner, RefusesWhatIsPastItsLimits) {
  expect_refused("vocab_size", [] { const Runner runner({.vocab_size = kMaxVocabSize + 1}); });
  expect_refused("max_num_reqs",
                 [] { const Runner runner({.vocab_size = 2, .max_num_reqs = kMaxRequests + 1}); });
  expect_refused("max_model_len",
                 [] { const Runner runner({.vocab_size = 2, .max_model_len = kMaxModelLen + 1}); });
  Runner runner({.vocab_size = 2, .max_model_len = 4});
  expect_refused("max_model_len", [&] { runner.add_request("a", TokenIds(5), {}); });
  expect_refused("stop_token_ids", [&] {
    runner.add_request("a", {}, {.stop_token_ids = TokenIds(kMaxListSize + 1)});
  });
  runner.add_request("a", {}, {});
  expect_refused("drafts", [&] { runner.prepare({"a"}, {.num_drafts = {kMaxDrafts + 1}}); });
}

TEST(Runner, TheTableHasATopNThatIsStoredFlat) {
  constexpr int kSize = 2000;
  std::vector<float> row(kSize);
  std::iota(row.begin(), row.end(), 0.0F);
  Runner runner({.vocab_size = kSize});
  SamplingParams params{.top_k = 500, .min_p = 1, .logprobs = 1, .return_sampling_mask = true};
  runner.add_request("narrow", TokenIds{1}, params);
  params.logprobs = 1500;
  runner.add_request("wide", TokenIds{1}, params);
  const Output out = runner.step({"narrow", "wide"}, {row.data(), DType::float32, 2, 0});
  EXPECT_EQ(out.stored_table().columns, 2);

  const Table table = Output(out).table();  // it lasts as long as any copy of the output
  ASSERT_EQ(table.columns, 1501);
  EXPECT_EQ(table.ids[1], kSize - 1);
  EXPECT_EQ(table.ids[2], 0);
  EXPECT_EQ(table.ids[2 * 1501 - 1], kSize - 1500);
  EXPECT_EQ(table.kept_ids[out.manifest->entries[1].place.kept], kSize - 1);
  EXPECT_EQ(out.table().ids, table.ids);
}

TEST(Runner, RefusesRowsThatOverlap) {
  const std::vector<float> cells(8);
  Runner runner({.vocab_size = 4});
  runner.add_request("a", {}, {});
  runner.add_request("b", {}, {});
  expect_refused("stride", [&] { runner.step({"a", "b"}, {cells.data(), DType::float32, 2, 3}); });
}

TEST(Runner, RefusesAMatrixThatHasAShapeButNoData) {
  const std::vector<float> row(4);
  const Logits logits{row.data(), DType::float32, 1, 4};
  const IntMatrix hollow{nullptr, 1, 1, 1};
  Runner runner({.vocab_size = 4});
  runner.add_request("a", {}, {});
  expect_refused("grammar_bitmask has 1 rows but no data",
                 [&] { runner.step({"a"}, logits, {.grammar_bitmask = hollow}); });
  expect_refused("token_ids has 1 rows but no data", [&] { runner.append({"a"}, hollow); });
  EXPECT_THAT(runner.output_token_ids("a"), ElementsAre());
}

TEST(Runner, NormalisesTheLargestVocabulary) {
  const std::vector<std::uint16_t> zeros(kMaxVocabSize);
  Runner runner({.vocab_size = kMaxVocabSize});
  runner.add_request(
      "a", {}, {.top_p = 0.75, .logprobs = 0, .logprobs_mode = LogprobsMode::processed_logprobs});
  const TokenLogprobs token =
      runner.step({"a"}, {zeros.data(), DType::bfloat16, 1}).tolists().logprobs[0]->at(0);
  EXPECT_EQ(token.rank, kMaxVocabSize / 4 * 3);
  EXPECT_LT(token.token_id, token.rank);
  EXPECT_NEAR(token.logprob, -std::log(token.rank), 1e-5);
}

TEST(Runner, RunningAheadAndRollingBackEqualsStepping) {
  const Workload work(333, 8);
  Runner stepped = work.runner();
  Runner ahead = work.runner();
  for (int step = 0; step < 5; ++step) {
    const Output out = ahead.run(ahead.prepare(work.ids()), work.logits(), {.commit = false});
    work.generate(ahead, 2);
    for (const ReqId& id : work.ids()) ahead.truncate(*id, step);
    ahead.append(work.ids(), {out.outcomes().token_ids, 8, 1, 1});
    ASSERT_EQ(out.tolists(), work.generate(stepped, 1)[0]);
  }
}

TEST(Runner, WritesToTheCallersMemoryWhichOutlivesIt) {
  const Workload work(100, 3);
  alignas(16) std::array<std::byte, 1 << 16> memory{};
  const auto lend = [&](std::size_t bytes) {
    EXPECT_LE(bytes, memory.size());
    return Buffer(memory.data(), [](std::byte* /*block*/) {});
  };
  const Output out = work.runner({.allocate_output = lend}).step(work.ids(), work.logits());
  EXPECT_EQ(out.buffer.get(), memory.data());
  EXPECT_EQ(out.tolists(), work.runner().step(work.ids(), work.logits()).tolists());
}

TEST(Runner, IgnoresAndRestoresTheCallersRoundingMode) {
  const Workload work(1000, 8);
  Runner plain = work.runner();
  const std::vector<Lists> expected = work.generate(plain, 4);
  std::fesetround(FE_UPWARD);
  Runner runner = work.runner();
  const std::vector<Lists> found = work.generate(runner, 4);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(found, expected);
}

// Pages of zeros that are never written take no memory.
TEST(Runner, IsRightInTheLastRowOfABatchOfMoreThan2To32Logits) {
  constexpr int kVocabSize = 1 << 17;
  constexpr std::int64_t kRows = (1 << 15) + 2;
  const std::unique_ptr<void, void (*)(void*)> memory(std::calloc(kRows * kVocabSize, 2),
                                                      std::free);
  ASSERT_TRUE(memory);
  const Logits logits{memory.get(), DType::bfloat16, kRows, kVocabSize};
  Runner runner({.vocab_size = kVocabSize});
  std::vector<ReqId> ids(kRows);
  TokenIds scored(kRows, kIgnoredToken);
  for (const auto& [row, id] : {std::pair{kRows / 2, "past 2^31"}, {kRows - 1, "last"}}) {
    scored[row] = static_cast<int>(row);
    static_cast<std::uint16_t*>(memory.get())[row * kVocabSize + row] = 0x4200;  // 32
    runner.add_request(id, {}, {.top_p = 0.9});
    ids[row] = id;
  }
  EXPECT_EQ(runner.step(ids, logits).tolists().sampled_token_ids,
            (TokenLists{{kRows / 2}, {kRows - 1}}));
  EXPECT_EQ(
      score(runner.config(), {&logits, 1}, scored, {.raw_logits = true}).tolists().back()->logprob,
      32);
}

TEST(Threads, SharingRowsOrOneRowChangesNoBit) {
  for (const Workload& work : {Workload(5000, 16), Workload(130001, 1)}) {
    Runner alone = work.runner();
    Runner shared = work.runner({.threads = make_thread_pool(3)});
    EXPECT_EQ(work.generate(shared, 4), work.generate(alone, 4));
  }
}

TEST(Threads, CallersOfOneRunnerTakeTurns) {
  constexpr int kSteps = 300;  // so that histories grow
  const Workload work(150, 4);
  Runner runner = work.runner();
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      const std::string passing = "passing " + std::to_string(i);
      for (int step = 0; step < kSteps; ++step) {
        runner.add_request(passing, TokenIds{1}, {});
        const auto batch = runner.prepare({work.ids()[i]});
        runner.remove_request(passing);
        EXPECT_EQ(runner.run(batch, {work.logits().row(i), DType::float32, 1})
                      .tolists()
                      .sampled_token_ids[0]
                      .size(),
                  1U);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  Runner alone = work.runner();
  work.generate(alone, kSteps);
  for (const ReqId& id : work.ids())
    EXPECT_EQ(runner.output_token_ids(*id), alone.output_token_ids(*id));
}

TEST(Threads, RunnersCanShareAPool) {
  const Workload work(9000, 8);
  const ThreadPool pool = make_thread_pool(2);
  const auto generate = [&] {
    Runner runner = work.runner({.threads = pool});
    return work.generate(runner, 5);
  };
  std::vector<Lists> theirs;
  std::thread other([&] { theirs = generate(); });
  const std::vector<Lists> ours = generate();
  other.join();
  EXPECT_EQ(ours, theirs);
}

}  // namespace
}  // namespace samedraw
