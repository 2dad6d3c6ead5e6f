// The host's side of the CUDA backend: launches, uploads, streams, graphs and errors.
#include <gmock/gmock.h>

#include <cstdlib>
#include <numeric>
#include <thread>

#include "runner/outputs/manifest.h"
#include "samedraw/dp/outputs.h"
#include "samedraw/stateless.h"
#include "sampling/cuda/host/pinned_chunks.h"
#include "sampling/cuda/kernels/kernels.h"
#include "sampling/cuda/launch.h"
#include "streams.h"

namespace samedraw::cuda {
namespace {

using harness::counters;
using harness::settings;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kVocab = 515;

SamplingParams chat() { return {.temperature = 0.7, .top_k = 50, .top_p = 0.9}; }
SamplingParams penalised() {
  return {.repetition_penalty = 3, .frequency_penalty = 1, .logprobs = 2};
}

using CudaBackend = harness::HarnessTest;

TEST_F(CudaBackend, ASteadyStepIsOneCopyAndTwoOrThreeLaunchesWithNoWaitOrAllocation) {
  Twins twins(kVocab);
  twins.add("a", chat());
  twins.add("b", penalised());
  twins.add("c", {.logprobs = -1, .dry_multiplier = 1, .typical_p = 0.5});
  const TestLogits logits(3, kVocab, 0);
  const TestLogits row(1, kVocab, 0);
  twins.step({"a", "b", "c"}, logits.view());
  const harness::Counters before = counters();
  for (int step = 0; step < 10; ++step) twins.gpu.step({"a", "b", "c"}, logits.view());
  EXPECT_EQ(30, counters().launches - before.launches);
  EXPECT_EQ(10, counters().copies - before.copies);
  twins.gpu.step({"a"}, row.view());  // with no logprobs
  EXPECT_EQ(32, counters().launches - before.launches);

  twins.gpu.remove_request("a");
  twins.gpu.add_request("d", TokenIds{1}, penalised());
  twins.gpu.step({"d", "b", "c"}, logits.view());
  EXPECT_EQ(before.host_waits, counters().host_waits);
  EXPECT_EQ(before.allocations, counters().allocations);
  EXPECT_EQ(cudaSuccess, cudaDeviceSynchronize());
}

// Nothing runs until the end, though histories grow, slots are reused and the stream changes.
TEST_F(CudaBackend, AHostFarAheadOfTheDeviceGetsTheCpusResults) {
  Twins twins(kVocab);
  twins.add("a", penalised());
  twins.add("b", chat());
  const std::array<cudaStream_t, 3> streams = {nullptr, new_stream(), new_stream()};
  const TestLogits logits(2, kVocab, 0);
  const std::int64_t waits = counters().host_waits;
  std::vector<std::pair<Output, Output>> outputs;
  for (int step = 0; step < 300; ++step) {
    twins.gpu.set_stream(streams[step / 7 % 3]);
    if (step % 20 == 0) {
      twins.both([](Runner& runner) { runner.remove_request("b"); });
      twins.add("b", chat(), TokenIds(30000 + step, 1));
    }
    const std::vector<ReqId> ids = {step % 2 == 0 ? "a" : "b", step % 2 == 0 ? "b" : "a"};
    outputs.emplace_back(twins.cpu.step(ids, logits.view()), twins.gpu.step(ids, logits.view()));
  }
  EXPECT_EQ(waits, counters().host_waits);
  for (const auto& [cpu, gpu] : outputs) expect_same_bits(cpu, gpu);
}

TEST_F(CudaBackend, PinnedMemoryIsBoundedHoweverMuchIsUploaded) {
  const std::shared_ptr<Backend> backend = make_backend(kGpu);
  std::vector<std::uint32_t> words((PinnedChunks::kMaxInFlight + 20) * Chunk::kBytes / 4 + 3);
  std::iota(words.begin(), words.end(), 0);
  const Buffer buffer = backend->allocate(4 * words.size());
  backend->upload(buffer.get(), words.data(), 4 * words.size());
  const std::int64_t allocations = counters().allocations;
  std::iota(words.begin(), words.end(), 5);
  backend->upload(buffer.get(), words.data(), 4 * words.size());
  EXPECT_EQ(allocations, counters().allocations);
  EXPECT_TRUE(words == words_of(*backend, buffer, 4 * words.size()));
}

TEST_F(CudaBackend, ACapturedRunReplaysForOtherRequestsAfterMemoryHasGrown) {
  Twins twins(kVocab);
  twins.add("a", chat());
  const TestLogits logits(3, kVocab, 0);
  cudaStream_t side = new_stream();
  const auto batch = twins.gpu.prepare({"a", {}, {}}, {.logprobs_width = 2});
  Output out = twins.gpu.run(batch, logits.view(), {.commit = false});
  twins.gpu.set_stream(side);
  cudaGraph_t graph = capture(side, [&] { twins.gpu.run(batch, logits.view(), {.out = &out}); });
  twins.gpu.set_stream(nullptr);

  const std::size_t scratch = twins.gpu.scratch_bytes();
  twins.add("b", penalised());
  twins.add("c", {.dry_multiplier = 2});
  EXPECT_GT(twins.gpu.scratch_bytes(), scratch);
  for (int step = 0; step < 280; ++step) {
    const std::vector<ReqId> ids = {"c", step % 2 == 0 ? ReqId("a") : ReqId(), "b"};
    twins.gpu.prepare(ids, {.out = &out});
    cudaGraphLaunch(graph, nullptr);
    const Output expected = twins.cpu.step(ids, logits.view(), {}, {.logprobs_width = 2});
    if (step % 31 == 0) expect_same_bits(expected, out);
  }
  EXPECT_EQ(twins.cpu.output_token_ids("b"), twins.gpu.output_token_ids("b"));
  cudaGraphDestroy(graph);
}

TEST_F(CudaBackend, ARunCapturedWithNoMarkedRequestReplaysForMarkedOnes) {
  for (const WatermarkScheme scheme : {WatermarkScheme::vllm, WatermarkScheme::sglang}) {
    Twins twins(kVocab, Watermark{.key = 7, .scheme = scheme, .context_width = 1});
    twins.add("a", {.watermark = false});
    const TestLogits logits(3, kVocab, 0);
    cudaStream_t side = new_stream();
    const auto batch = twins.gpu.prepare({"a", {}, {}});
    Output out = twins.gpu.run(batch, logits.view(), {.commit = false});
    twins.gpu.set_stream(side);
    cudaGraph_t graph = capture(side, [&] { twins.gpu.run(batch, logits.view(), {.out = &out}); });
    twins.gpu.set_stream(nullptr);

    twins.add("b", {});
    twins.add("c", {});
    for (int step = 0; step < 12; ++step) {
      twins.gpu.prepare({"b", "c", "a"}, {.out = &out});
      cudaGraphLaunch(graph, nullptr);
      expect_same_bits(twins.cpu.step({"b", "c", "a"}, logits.view()), out);
    }
    cudaGraphDestroy(graph);
  }
}

TEST_F(CudaBackend, CallsThatAGraphCannotReplayAreRefusedAndLeaveTheCaptureWhole) {
  Twins twins(kVocab);
  twins.add("a", chat());
  const TestLogits logits(1, kVocab, 0);
  cudaStream_t stream = new_stream();
  twins.gpu.set_stream(stream);
  const auto refused = ThrowsMessage<std::invalid_argument>(HasSubstr("being captured"));
  cudaGraphDestroy(capture(stream, [&] {
    EXPECT_THAT([&] { twins.gpu.step({"a"}, logits.view()); }, refused);
    EXPECT_THAT([&] { twins.gpu.add_request("b", {}, {}); }, refused);
    EXPECT_THAT([&] { return twins.gpu.output_token_ids("a"); }, refused);
  }));
  twins.step({"a"}, logits.view());
}

TEST_F(CudaBackend, MemoryThatIsDroppedDuringACaptureIsFreedAfterIt) {
  make_backend(kGpu);
  cudaDeviceSynchronize();
  const std::int64_t bytes = counters().live_bytes;
  cudaStream_t stream = new_stream();
  std::shared_ptr<Backend> backend = make_backend(kGpu);
  backend->set_stream(stream);
  Buffer buffer = backend->allocate(1000);
  cudaGraphDestroy(capture(stream, [&] {
    backend.reset();
    buffer.reset();
  }));
  make_backend(kGpu);
  EXPECT_EQ(cudaSuccess, cudaDeviceSynchronize());
  EXPECT_EQ(bytes, counters().live_bytes);
}

TEST_F(CudaBackend, AnOutputOutlivesItsRunnerWithItsWorkStillQueued) {
  const TestLogits logits(1, kVocab, 0);
  const auto [cpu, gpu] = [&] {
    Twins twins(kVocab);
    twins.add("a", penalised());
    return std::pair{twins.cpu.step({"a"}, logits.view()), twins.gpu.step({"a"}, logits.view())};
  }();
  expect_same_bits(cpu, gpu);
}

TEST_F(CudaBackend, ResultsThatAreKeptHoldNoMemoryButTheirOwn) {
  RunnerConfig config = Twins::configure(kVocab, kGpu);
  config.seed.reset();
  const TestLogits logits(1, kVocab, 0);
  const SamplingParams params = penalised();
  const auto one = [&] { return sample(config, logits.view(), std::array{&params}); };
  one();
  cudaDeviceSynchronize();
  const harness::Counters before = counters();
  std::vector<Buffer> kept;
  std::int64_t bytes = 0;
  for (int round = 0; round < 40; ++round) {
    for (const Output& out :
         {one(), dp::merge(std::array{one()}), dp::split(one(), {{"0"}}).at(0)}) {
      kept.push_back(out.buffer);
      bytes += static_cast<std::int64_t>(out.manifest->bytes());
    }
    const Scores scores = score(config, std::array{logits.view()}, TokenIds{1});
    kept.push_back(scores.buffer);
    bytes += static_cast<std::int64_t>(scores.shape.bytes());
    cudaDeviceSynchronize();
  }
  EXPECT_EQ(bytes, counters().live_bytes - before.live_bytes);
  EXPECT_EQ(before.allocations, counters().allocations) << "of pinned memory";
}

TEST_F(CudaBackend, ListsWaitForTheirOwnStepAndNoLaterOne) {
  Twins twins(kVocab);
  twins.add("a", {.logprobs = 1, .prompt_logprobs = 1});
  const TestLogits logits(1, kVocab, 0);
  twins.both([&](Runner& runner) { runner.score_prompt("a", logits.view(), 0); });
  const Output first = twins.gpu.step({"a"}, logits.view());
  const Output part = dp::split(first, {{"a"}}).at(0);
  const Output second = twins.gpu.step({"a"}, logits.view());
  const Lists expected = twins.cpu.step({"a"}, logits.view()).tolists();
  EXPECT_TRUE(expected == first.tolists());
  EXPECT_TRUE(expected == part.tolists());
  EXPECT_TRUE(is_busy(nullptr));
  EXPECT_TRUE(twins.cpu.step({"a"}, logits.view()).tolists() == second.tolists());
}

TEST_F(CudaBackend, AStepOnItsOwnStreamDoesNotWaitForTheDefaultOne) {
  RunnerConfig config = Twins::configure(kVocab, kGpu);
  config.stream = new_stream();
  config.seed.reset();
  const SamplingParams params = chat();
  make_backend(kGpu);
  harness::start({}, [] {});
  EXPECT_EQ(1, sample(config, TestLogits(1, kVocab, 0).view(), std::array{&params})
                   .tolists()
                   .req_ids.size());
  EXPECT_TRUE(is_busy(nullptr));
}

TEST_F(CudaBackend, AReplayMayNotReadDraftsFromATensorThatWasNotCaptured) {
  Twins twins(kVocab);
  twins.add("a", chat());
  const TestLogits logits(2, kVocab, 0);
  cudaStream_t stream = new_stream();
  twins.gpu.set_stream(stream);
  const auto batch = twins.gpu.prepare({"a"}, {.draft_token_ids = {{7}}});
  Output out = twins.gpu.run(batch, logits.view(), {.commit = false});
  cudaGraphDestroy(capture(stream, [&] { twins.gpu.run(batch, logits.view(), {.out = &out}); }));
  EXPECT_THAT([&] { (twins.gpu.prepare({"a"}, {.num_drafts = {1}, .out = &out})); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("reads 0 drafts")));

  const std::int32_t draft = 7;
  const auto from_tensor = twins.gpu.prepare({"a"}, {.num_drafts = {1}});
  const RunOptions options{.draft_token_ids = {&draft, 1, 1, 1}, .out = &out};
  cudaGraph_t graph = capture(stream, [&] { twins.gpu.run(from_tensor, logits.view(), options); });
  twins.gpu.prepare({"a"}, {.num_drafts = {1}, .out = &out});
  cudaGraphLaunch(graph, stream);
  expect_same_bits(twins.cpu.step({"a"}, logits.view(), {}, {.draft_token_ids = {{7}}}), out);
  cudaGraphDestroy(graph);
}

TEST_F(CudaBackend, ScratchFollowsTheFeaturesInUseAndOneLaunchsRows) {
  const std::shared_ptr<Backend> backend = make_backend(kGpu);
  backend->reserve({128256, kLaunchRows});
  const std::size_t plain = backend->scratch_bytes();
  EXPECT_LE(plain, kLaunchRows * (63 * 212 + 128));  // 212 bytes for each 2,048 tokens
  backend->reserve({128256, 1 << 20});
  EXPECT_EQ(plain, backend->scratch_bytes());
  backend->reserve({128256, 1, true});
  const int blocks = 2 * settings().multiprocessors;
  EXPECT_LT(backend->scratch_bytes() - plain, blocks * 128256 * 4.5);
  EXPECT_GT(backend->scratch_bytes() - plain, blocks * 128256 * 4.0);
}

TEST_F(CudaBackend, AReplayFindsItsBatchAfterALargerOneWasUploaded) {
  Twins twins(kVocab);
  twins.add("a", chat());
  twins.add("b", penalised());
  const TestLogits row(1, kVocab, 0);
  cudaStream_t stream = new_stream();
  twins.gpu.set_stream(stream);
  const auto batch = twins.gpu.prepare({"a"}, {.logprobs_width = 2});
  Output out = twins.gpu.run(batch, row.view(), {.commit = false});
  cudaGraph_t graph = capture(stream, [&] { twins.gpu.run(batch, row.view(), {.out = &out}); });
  twins.gpu.prepare(std::vector<ReqId>(1000));
  twins.gpu.prepare({"b"}, {.out = &out});
  cudaGraphLaunch(graph, stream);
  expect_same_bits(twins.cpu.step({"b"}, row.view()), out);
  cudaGraphDestroy(graph);
}

TEST_F(CudaBackend, RowsAreCopiedAndFilledAtAnyPitch) {
  const std::shared_ptr<Backend> backend = make_backend(kGpu);
  const std::array<std::uint32_t, 4> from = {1, 2, 3, 4};
  const Buffer to = backend->allocate(32);
  backend->fill(to.get(), 9, 8);
  backend->copy_rows(to.get(), 12, from.data(), 8, 8, 2);
  backend->copy_rows(to.get() + 20, 8, from.data(), 0, 4, 2);
  EXPECT_THAT(words_of(*backend, to, 32), testing::ElementsAre(1, 2, 9, 3, 4, 1, 9, 1));
}

TEST_F(CudaBackend, ManyCopiesOfAnySizeAndAlignmentTakeOneLaunch) {
  std::vector<std::uint32_t> from(1 << 16);
  std::iota(from.begin(), from.end(), 0x01020304);
  const auto copied = [&](Device device) {
    constexpr std::size_t kRoom = 1 << 17;
    const std::shared_ptr<Backend> backend = make_backend(device);
    const Buffer to = backend->allocate(12 * kRoom);
    backend->fill(to.get(), 0, 3 * kRoom);
    std::vector<Copy> copies;
    for (const std::size_t unit : {1, 2, 4, 16}) {
      for (const auto& [width, rows] :
           {std::array<std::size_t, 2>{0, 5}, {3, 1999}, {40000 / unit + 1, 2}}) {
        const std::size_t bytes = width * unit;
        copies.push_back({to.get() + copies.size() * kRoom + unit, bytes + unit, from.data() + 4,
                          bytes + 2 * unit, bytes, rows});
      }
    }
    const std::int64_t launches = counters().launches;
    backend->copy_all(copies);
    EXPECT_EQ(backend->on_host() ? 0 : 1, counters().launches - launches);
    return words_of(*backend, to, 12 * kRoom);
  };
  EXPECT_TRUE(copied({}) == copied(kGpu));
}

TEST_F(CudaBackend, ABadTokenOnTheDeviceFailsItsRequestAlone) {
  Twins twins(kVocab);
  twins.add("a", penalised());
  twins.add("b", penalised());
  const TokenIds tokens = {kVocab, 7};
  twins.gpu.append({"a", "b"}, {tokens.data(), 2, 1, 1});
  const Lists lists = twins.gpu.step({"a", "b"}, TestLogits(2, kVocab, 0).view()).tolists();
  EXPECT_THAT(lists.finish_reasons, testing::ElementsAre(FinishReason::error, FinishReason::none));
  EXPECT_THAT(twins.gpu.output_token_ids("b"), testing::ElementsAre(7, testing::_));
}

TEST_F(CudaBackend, RunningOutOfMemoryLosesNothing) {
  Twins twins(kVocab);
  twins.add("a", chat());
  settings().memory_limit = counters().live_bytes + 100000;
  EXPECT_THAT([&] { twins.gpu.add_request("b", TokenIds(100000, 1), {}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("bytes on cuda:0: out of memory")));
  EXPECT_FALSE(twins.gpu.contains("b"));
  twins.step({"a"}, TestLogits(1, kVocab, 0).view());
}

// A device is set up once in a process, so each of the following has one of its own.

TEST_F(CudaBackend, AGpuThatIsMissingOrTooOldIsNamed) {
  const auto make = [] { make_backend({Device::Kind::cuda, 1}); };
  EXPECT_THAT(make, ThrowsMessage<std::invalid_argument>(
                        HasSubstr("'cuda:1' is not available: the number of visible GPUs is 1")));
  settings().devices = 0;
  EXPECT_THAT(make, ThrowsMessage<std::invalid_argument>(HasSubstr("no device")));
  settings().devices = 2;
  settings().compute_major = 7;
  EXPECT_THAT(make, ThrowsMessage<std::invalid_argument>(HasSubstr("It is sm_70")));
}

TEST_F(CudaBackend, ADeviceThatDiffersFromTheCpuIsRefusedUntilItAgrees) {
  settings().devices = 3;
  settings().corrupt_downloads = true;
  const auto make = [] { make_backend({Device::Kind::cuda, 2}); };
  EXPECT_THAT(
      make, ThrowsMessage<std::runtime_error>(HasSubstr("'cuda:2' failed samedraw's self-check")));
  EXPECT_THROW(make(), std::runtime_error);
  settings().corrupt_downloads = false;
  make();
  const std::int64_t launches = counters().launches;
  make();
  EXPECT_EQ(launches, counters().launches);
}

TEST_F(CudaBackend, TheSelfCheckNoticesAFaultInEachKernelThatSamplesOrScores) {
  settings().devices = 7;
  settings().multiprocessors = 10;  // so that some of its steps are small, and some are not
  const auto make = [] { make_backend({Device::Kind::cuda, 6}); };
  const auto expect_refused_without = [&](const char* name, auto kernel) {
    settings().idle_kernel = reinterpret_cast<const void*>(kernel);
    EXPECT_THAT(make, ThrowsMessage<std::runtime_error>(HasSubstr("self-check"))) << name;
  };
  expect_refused_without("step", step_kernel());
  expect_refused_without("small step", small_step_kernel());
  expect_refused_without("marked step", marked_step_kernel());
  expect_refused_without("watermark", strip_kernels_for(DType::bfloat16, true, true).watermark);
  expect_refused_without("shard", shard_kernel_for(ShardPhase::finish));
  expect_refused_without("small shard", small_shard_kernel_for(ShardPhase::finish));
  expect_refused_without("score", score_kernel());
  settings().idle_kernel = nullptr;
  EXPECT_NO_THROW(make());
}

TEST_F(CudaBackend, AnotherDeviceOfAnOlderKindWorksAndIsNotLeftCurrent) {
  settings().devices = 4;
  settings().compute_major = 8;
  Runner runner(Twins::configure(kVocab, {Device::Kind::cuda, 3}));
  runner.add_request("a", {}, {.allowed_token_ids = TokenIds{77}});
  EXPECT_EQ(TokenIds{77},
            runner.step({"a"}, TestLogits(1, kVocab, 0).view()).tolists().sampled_token_ids[0]);
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(0, current);
}

TEST_F(CudaBackend, DroppingARunnerOnANewThreadOpensNoContextOnAnotherDevice) {
  settings().devices = 2;
  counters().contexts = 0;
  std::optional<Runner> runner(std::in_place, Twins::configure(kVocab, {Device::Kind::cuda, 1}));
  runner->add_request("a", {}, {});
  std::thread([&] { runner.reset(); }).join();
  EXPECT_EQ(1U << 1, counters().contexts);
}

TEST_F(CudaBackend, ALaunchHasNoMoreBlocksThanSharedMemoryHolds) {
  const int multiprocessors = settings().multiprocessors;
  EXPECT_EQ(2 * multiprocessors, load_kernels(multiprocessors).blocks);
  settings().shared_bytes_per_multiprocessor = 100 << 10;  // as on sm_86, 89 and 120
  EXPECT_EQ(multiprocessors, load_kernels(multiprocessors).blocks);
}

TEST_F(CudaBackend, TheEnvironmentCanTurnTheOverlapOfLaunchesOff) {
  settings().devices = 6;
  const auto overlaps = [](int device, const char* setting) {
    setenv("SAMEDRAW_CUDA_OVERLAP", setting, 1);  // NOLINT(concurrency-mt-unsafe)
    const std::int64_t before = counters().overlapping_launches;
    const Runner runner(Twins::configure(kVocab, {Device::Kind::cuda, device}));
    return counters().overlapping_launches > before;
  };
  EXPECT_THAT([&] { overlaps(4, "no"); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("must be 0 or 1, got 'no'")));
  EXPECT_FALSE(overlaps(4, "0"));
  EXPECT_TRUE(overlaps(5, "1"));
  unsetenv("SAMEDRAW_CUDA_OVERLAP");  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace
}  // namespace samedraw::cuda
