// Where scratch memory comes from, and when it grows and shrinks.
#include <gmock/gmock.h>

#include "runner/steps/scratch_budget.h"
#include "samedraw/dp/sharded_runner.h"
#include "samedraw/stateless.h"
#include "streams.h"

namespace samedraw::cuda {
namespace {

constexpr int kVocab = 515;
constexpr int kLongEnough = 2 * ScratchBudget::kStepsPerReview;

SamplingParams greedy() { return {.temperature = 0}; }
SamplingParams costly() { return {.repetition_penalty = 3, .logprobs = -1, .dry_multiplier = 1}; }

class ScratchMemory : public harness::HarnessTest {
 protected:
  void SetUp() override {
    HarnessTest::SetUp();
    config.stream = allocator.stream = new_stream();
    config.allocate_scratch = allocator.function();
    twins.gpu = Runner(config);
    twins.add("a", greedy());
    step_a(1);
    least = allocator.live_bytes;
  }

  void step_a(int steps) {
    for (int step = 0; step < steps; ++step)
      twins.both([&](Runner& runner) { runner.step({"a"}, row.view()); });
  }
  void remove(std::string_view id) {
    twins.both([&](Runner& runner) { runner.remove_request(id); });
  }
  void use_stream(cudaStream_t stream) { twins.gpu.set_stream(allocator.stream = stream); }

  const TestLogits row{1, kVocab, 0};
  const std::vector<std::int32_t> mask_words = std::vector(words_for(kVocab), 0x55555555);
  const IntMatrix mask{mask_words.data(), 1, words_for(kVocab), words_for(kVocab)};
  RunnerConfig config = Twins::configure(kVocab, kGpu);
  StreamAllocator allocator;
  Twins twins{kVocab};
  std::size_t least = 0;
};

TEST_F(ScratchMemory, ComesFromTheCallerAndGoesBackWithTheRunner) {
  twins.add("b", costly());
  EXPECT_GT(allocator.live_bytes, least);
  EXPECT_EQ(allocator.live_bytes, twins.gpu.scratch_bytes());
  const Output kept = twins.gpu.step({"b"}, row.view());
  twins.gpu = Runner(Twins::configure(kVocab, kGpu));
  EXPECT_EQ(0, allocator.live_bytes);
  expect_same_bits(twins.cpu.step({"b"}, row.view()), kept);
}

TEST_F(ScratchMemory, OfSampleAndScoreIsTheCallersToo) {
  const SamplingParams params = costly();
  RunnerConfig unseeded = config;
  unseeded.seed.reset();
  int taken = allocator.blocks_taken;
  const Output out = sample(unseeded, row.view(), std::array{&params});
  EXPECT_GT(allocator.blocks_taken, taken);
  taken = allocator.blocks_taken;
  const Scores scores = score(config, std::array{row.view()}, TokenIds{1});
  EXPECT_GT(allocator.blocks_taken, taken);
  EXPECT_EQ(least, allocator.live_bytes);
}

TEST_F(ScratchMemory, IsNotReusedOnItsFirstStreamWhileAnotherStillWorksInIt) {
  cudaStream_t first = allocator.stream;
  use_stream(new_stream());
  const Output before_growth = twins.gpu.step({"a"}, row.view());
  twins.add("b", costly());
  cudaStreamSynchronize(first);
  expect_same_bits(twins.cpu.step({"a"}, row.view()), before_growth);

  cudaStream_t second = allocator.stream;
  use_stream(first);
  const Output before_the_end = twins.gpu.step({"b"}, row.view());
  twins.gpu = Runner(Twins::configure(kVocab, kGpu));
  EXPECT_EQ(0, allocator.live_bytes);
  cudaStreamSynchronize(second);
  expect_same_bits(twins.cpu.step({"b"}, row.view()), before_the_end);
}

TEST_F(ScratchMemory, ThatIsDroppedWhileItsStreamIsCapturedGoesBackAfterwards) {
  cudaStream_t first = allocator.stream;
  use_stream(new_stream());
  step_a(1);
  cudaGraphDestroy(capture(first, [&] { const Runner dropped = std::move(twins.gpu); }));
  EXPECT_EQ(least, allocator.live_bytes);
  make_backend(kGpu);
  EXPECT_EQ(0, allocator.live_bytes);
}

TEST_F(ScratchMemory, ShrinksSomeStepsAfterTheRequestThatNeededItIsGone) {
  twins.add("b", costly());
  const std::size_t most = allocator.live_bytes;
  step_a(kLongEnough);
  EXPECT_EQ(most, allocator.live_bytes) << "a request that sits steps out keeps its memory";
  twins.step({"b"}, row.view());
  remove("b");
  step_a(kLongEnough);
  EXPECT_EQ(least, allocator.live_bytes);
  EXPECT_EQ(least, twins.gpu.scratch_bytes());
  twins.step({"a"}, row.view());
}

TEST_F(ScratchMemory, ShrinksAfterALargeBatchAndAGrammar) {
  twins.step({"a", {}, {}, {}}, TestLogits(4, kVocab, 0).view());
  twins.step({"a"}, row.view(), {.grammar_bitmask = mask});
  EXPECT_GT(allocator.live_bytes, least);
  step_a(kLongEnough);
  EXPECT_EQ(least, allocator.live_bytes);
  twins.step({"a"}, row.view(), {.grammar_bitmask = mask});
}

TEST_F(ScratchMemory, ShrinksAtOnceWhenTheLastRequestIsGone) {
  twins.add("b", costly());
  remove("b");
  remove("a");
  EXPECT_EQ(least, allocator.live_bytes);
}

TEST_F(ScratchMemory, StaysPutWhileRequestsAndGrammarsComeAndGo) {
  const int taken = allocator.blocks_taken;
  for (int round = 0; round < 6; ++round) {
    twins.add("b", costly());
    remove("b");
    twins.step({"a"}, row.view(), {.grammar_bitmask = mask});
    step_a(ScratchBudget::kStepsPerReview / 2);
  }
  EXPECT_EQ(taken + 1, allocator.blocks_taken);
}

TEST_F(ScratchMemory, KeepsTheRowsAndGrammarOfACapturedRun) {
  const TestLogits logits(2, kVocab, 0);
  const IntMatrix masks{mask.data, 2, mask.columns, 0};
  twins.add("b", costly());
  twins.step({"a", "b"}, logits.view(), {.grammar_bitmask = masks});
  const auto batch = twins.gpu.prepare({"a", "b"});
  Output out = twins.gpu.run(batch, logits.view(), {.commit = false});
  cudaGraph_t graph = capture(allocator.stream, [&] {
    twins.gpu.run(batch, logits.view(), {.grammar_bitmask = masks, .out = &out});
  });
  const std::size_t most = allocator.live_bytes;
  remove("b");
  step_a(kLongEnough);
  EXPECT_LT(allocator.live_bytes, most);

  twins.gpu.prepare({{}, "a"}, {.out = &out});
  cudaGraphLaunch(graph, allocator.stream);
  EXPECT_EQ(twins.cpu.step({{}, "a"}, logits.view(), {.grammar_bitmask = masks}).tolists(),
            out.tolists());
  cudaGraphDestroy(graph);
}

TEST_F(ScratchMemory, OfAGrammarsUncommittedRunIsStillThereForALaterCapture) {
  Output out = twins.gpu.step({"a"}, row.view(), {.grammar_bitmask = mask, .commit = false});
  step_a(kLongEnough);
  const auto batch = twins.gpu.prepare({"a"});
  cudaGraphDestroy(capture(allocator.stream, [&] {
    EXPECT_NO_THROW(twins.gpu.run(batch, row.view(), {.grammar_bitmask = mask, .out = &out}));
  }));
}

TEST_F(ScratchMemory, ThatIsReservedServesEveryRequestAndNeverMoves) {
  twins.gpu.reserve();
  const std::size_t reserved = allocator.live_bytes;
  const int taken = allocator.blocks_taken;
  remove("a");
  twins.add("a", greedy());
  step_a(kLongEnough);
  twins.add("b", costly());
  std::vector<ReqId> ids(100);
  ids.back() = "b";
  twins.step(ids, TestLogits(100, kVocab, 0).view(),
             {.grammar_bitmask = {mask.data, 100, mask.columns, 0}});
  EXPECT_EQ(taken, allocator.blocks_taken);
  EXPECT_EQ(reserved, allocator.live_bytes);
}

TEST_F(ScratchMemory, OfAShardedRunnerIsReservedAlike) {
  twins.gpu.reserve();
  dp::ShardedRunner sharded(config, group_of_one(allocator.stream), dp::Layout::rows);
  sharded.reserve();
  EXPECT_EQ(twins.gpu.scratch_bytes(), sharded.scratch_bytes());
  EXPECT_EQ(2 * sharded.scratch_bytes(), allocator.live_bytes);
}

TEST_F(ScratchMemory, AFullAllocatorRefusesGrowthAndPutsOffShrinking) {
  allocator.is_full = true;
  EXPECT_THROW(twins.gpu.add_request("b", {}, costly()), std::bad_alloc);
  EXPECT_THROW(twins.gpu.reserve(), std::bad_alloc);
  EXPECT_FALSE(twins.gpu.contains("b"));
  allocator.is_full = false;
  twins.add("b", costly());
  remove("b");
  allocator.is_full = true;
  step_a(kLongEnough);
  twins.step({"a"}, row.view());
  EXPECT_GT(allocator.live_bytes, least);
  allocator.is_full = false;
  step_a(kLongEnough);
  EXPECT_EQ(least, allocator.live_bytes);
}

TEST_F(ScratchMemory, TheLastRequestCanBeRemovedDuringACapture) {
  twins.add("b", costly());
  remove("b");
  const int taken = allocator.blocks_taken;
  cudaGraphDestroy(capture(allocator.stream, [&] { remove("a"); }));
  EXPECT_EQ(taken, allocator.blocks_taken);
}

TEST_F(ScratchMemory, AnAllocatorThatGivesNothingIsNamed) {
  config.allocate_scratch = [](std::size_t /*bytes*/) { return Buffer(); };
  EXPECT_THAT([&] { const Runner runner(config); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("caller's allocator")));
}

}  // namespace
}  // namespace samedraw::cuda
