// Every call that reads an output, on another stream than the one that writes it. The harness runs
// a stream only as far as something waits for it, and unmaps freed memory.
#include <gmock/gmock.h>

#include "runner/outputs/packing.h"
#include "samedraw/dp/outputs.h"
#include "samedraw/dp/sharded_runner.h"
#include "streams.h"

namespace samedraw::cuda {
namespace {

constexpr int kVocab = 515;

// Each gives a result with the lists of `out`, which holds request "a".
struct Reader {
  const char* name;
  Output (*read)(const Output& out, cudaStream_t stream);
};

constexpr std::array<Reader, 4> kDeviceReaders = {{
    {"Merge", [](const Output& out, cudaStream_t stream) { return dp::merge({&out, 1}, stream); }},
    {"Split",
     [](const Output& out, cudaStream_t stream) { return dp::split(out, {{"a"}}, stream).at(0); }},
    {"Gather",
     [](const Output& out, cudaStream_t stream) {
       return dp::gather(*group_of_one(stream), out).value_or(Output{});
     }},
    {"Scatter",
     [](const Output& out, cudaStream_t stream) {
       return dp::scatter(*group_of_one(stream), &out, {{"a"}});
     }},
}};

class Reading : public harness::HarnessTest {
 protected:
  // Gives the runners request "a", whose first output has prompt scores in memory of their own.
  void start(const Allocator& allocate_output = {}) {
    RunnerConfig config = Twins::configure(kVocab, kGpu);
    config.stream = allocator.stream = writer;
    config.allocate_output = allocate_output;
    twins.gpu = Runner(config);
    twins.add("a", {.temperature = 5, .logprobs = 1, .prompt_logprobs = 1});
    twins.both([&](Runner& runner) { runner.score_prompt("a", logits.view(), 0); });
  }

  Output step(Output* out = nullptr) { return twins.gpu.step({"a"}, logits.view(), {.out = out}); }
  Lists next_on_cpu() { return twins.cpu.step({"a"}, logits.view()).tolists(); }

  // Leaves the runner on the stream that captured, as a Python caller does.
  void capture_into(Output& out) {
    twins.step({"a"}, logits.view());  // which delivers the prompt scores
    const auto batch = twins.gpu.prepare({"a"});
    out = twins.gpu.run(batch, logits.view(), {.commit = false});
    cudaStream_t side = new_stream();
    twins.gpu.set_stream(side);
    graph = capture(side, [&] { twins.gpu.run(batch, logits.view(), {.out = &out}); });
    cudaDeviceSynchronize();
  }

  void TearDown() override {
    EXPECT_EQ(cudaSuccess, cudaDeviceSynchronize());
    cudaGraphDestroy(graph);
    HarnessTest::TearDown();
  }

  const TestLogits logits{1, kVocab, 0};
  cudaStream_t writer = new_stream();
  cudaStream_t reader = new_stream();
  StreamAllocator allocator;
  Twins twins{kVocab};
  cudaGraph_t graph = nullptr;
};

TEST_F(Reading, ListsAndBytesOfACapturedOutputWaitForEachReplayOnTheGivenStream) {
  start();
  Output out;
  capture_into(out);
  for (int replay = 0; replay < 3; ++replay) {
    cudaGraphLaunch(graph, reader);
    EXPECT_EQ(next_on_cpu(), out.as_of(reader).tolists());
    cudaGraphLaunch(graph, reader);
    EXPECT_EQ(next_on_cpu(), from_bytes(to_bytes(out.as_of(reader))).tolists());
  }
}

TEST_F(Reading, ListsOfACapturedOutputAlsoWaitForAReplayOnTheRunnersStream) {
  start();
  Output out;
  capture_into(out);
  twins.gpu.set_stream(writer);
  twins.gpu.prepare({"a"}, {.out = &out});
  cudaGraphLaunch(graph, writer);
  EXPECT_EQ(next_on_cpu(), out.as_of(reader).tolists());
}

TEST_F(Reading, AReplayAfterAPlainStepIntoTheCapturedOutputIsWaitedFor) {
  start();
  Output out;
  capture_into(out);
  twins.gpu.set_stream(writer);
  step(&out);
  next_on_cpu();
  cudaGraphLaunch(graph, writer);
  EXPECT_EQ(next_on_cpu(), out.tolists());
}

TEST_F(Reading, AShardedStepOverwritesAnOutputOnlyAfterItsReaders) {
  dp::ShardedRunner sharded(Twins::configure(kVocab, kGpu), group_of_one(writer), dp::Layout::rows);
  sharded.add_request("a", {}, {.temperature = 5});
  twins.cpu.add_request("a", {}, {.temperature = 5});
  Output out = sharded.step({"a"}, {logits.view(), kVocab});
  const Output merged = dp::merge({&out, 1}, reader);
  sharded.step({"a"}, {logits.view(), kVocab}, {.out = &out});
  cudaStreamSynchronize(writer);
  EXPECT_EQ(next_on_cpu(), merged.tolists());
  EXPECT_EQ(next_on_cpu(), out.tolists());
}

TEST_F(Reading, AnOutputThatIsOverwrittenOnAnotherStreamOutlastsThatStep) {
  start(allocator.function());
  Output out = step();
  twins.gpu.set_stream(reader);
  step(&out);
  out = {};
  twins.gpu.prepare({"a"});
  EXPECT_EQ(0, allocator.live_bytes);
  cudaStreamSynchronize(writer);
  next_on_cpu();
  next_on_cpu();
  EXPECT_EQ(twins.cpu.output_token_ids("a"), twins.gpu.output_token_ids("a"));
}

TEST_F(Reading, TheCallersMemoryGoesBackAtOnceWhereOneStreamUsedIt) {
  start(allocator.function());
  const Output merged = dp::merge(std::array{step()}, writer);
  EXPECT_EQ(1, allocator.blocks_taken);
  EXPECT_EQ(0, allocator.live_bytes);
  EXPECT_EQ(next_on_cpu(), merged.tolists());
}

class EachReader : public Reading, public testing::WithParamInterface<Reader> {
 protected:
  Output read(const Output& out) { return GetParam().read(out, reader); }

  void expect_dropping_is_safe() {
    const Output result = read(step());
    step();  // which frees what was dropped
    cudaStreamSynchronize(writer);
    EXPECT_EQ(next_on_cpu(), result.tolists());
  }
};

TEST_P(EachReader, WaitsForItsSourcesStepAndNoLaterOneAndNotOnTheHost) {
  start();
  const Output first = step();
  const Output second = step();
  const std::int64_t waits = harness::counters().host_waits;
  const Output result = read(first);
  EXPECT_EQ(waits, harness::counters().host_waits);
  EXPECT_EQ(next_on_cpu(), result.tolists());
  EXPECT_TRUE(is_busy(writer));
}

TEST_P(EachReader, DoesNotHoldUpTheStepsAfterItsSource) {
  start();
  const Output first = step();
  const Output result = read(first);
  next_on_cpu();
  EXPECT_EQ(next_on_cpu(), step().tolists());
  EXPECT_TRUE(is_busy(reader));
}

TEST_P(EachReader, KeepsTheBackendsMemoryUntilItHasReadIt) {
  start();
  expect_dropping_is_safe();
}

TEST_P(EachReader, KeepsTheCallersMemoryUntilItHasReadIt) {
  start(allocator.function());
  expect_dropping_is_safe();
  EXPECT_EQ(0, allocator.live_bytes);
}

TEST_P(EachReader, ReadsBeforeALaterStepOverwritesItsSource) {
  start();
  Output out = step();
  const Output result = read(out);
  step(&out);
  cudaStreamSynchronize(writer);
  EXPECT_EQ(next_on_cpu(), result.tolists());
}

TEST_P(EachReader, ReadsOneReplayBeforeTheNextOverwritesIt) {
  start();
  Output out;
  capture_into(out);
  twins.gpu.set_stream(writer);
  std::vector<Output> results;
  for (int replay = 0; replay < 3; ++replay) {
    twins.gpu.prepare({"a"}, {.out = &out});
    cudaGraphLaunch(graph, writer);
    results.push_back(read(out));
  }
  cudaStreamSynchronize(writer);
  for (const Output& result : results) EXPECT_EQ(next_on_cpu(), result.tolists());
}

INSTANTIATE_TEST_SUITE_P(OnAnotherStream, EachReader, testing::ValuesIn(kDeviceReaders),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace samedraw::cuda
