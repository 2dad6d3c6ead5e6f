// The harness must run correct kernels correctly, and catch each kind of planted mistake.
#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "fixture.h"

namespace harness {
namespace {

using testing::Each;
using testing::HasSubstr;

unsigned* shared_words() { return reinterpret_cast<unsigned*>(block_memory); }

// Each thread reads what the thread `distance` further on has written.
std::vector<unsigned> pass_along(unsigned distance, bool with_barrier) {
  std::vector<unsigned> seen(64);
  EXPECT_EQ(cudaSuccess, run({}, [&] {
              shared_words()[threadIdx.x] = 7;
              if (with_barrier) __syncthreads();
              const unsigned other = threadIdx.x + distance;
              seen[threadIdx.x] = other < 64 ? shared_words()[other] : 7;
            }));
  return seen;
}

using Kernels = OrderedTest;
INSTANTIATE_TEST_SUITE_P(Harness, Kernels, all_orders(), order_name);

TEST_P(Kernels, EveryThreadOfEveryBlockRunsOnce) {
  std::vector<int> runs(std::size_t{12} * 96);
  ASSERT_EQ(cudaSuccess, run({.blocks = 12, .threads = 96},
                             [&] { ++runs[blockIdx.x * blockDim.x + threadIdx.x]; }));
  EXPECT_THAT(runs, Each(1));
}

TEST_P(Kernels, ABarrierPublishesSharedMemory) {
  EXPECT_THAT(pass_along(32, true), Each(7U));
  EXPECT_THAT(pass_along(-32U, true), Each(7U));
}

TEST_P(Kernels, WarpOperationsSeeTheirOwnWarp) {
  std::vector<std::array<unsigned, 7>> got(64);
  ASSERT_EQ(cudaSuccess, run({}, [&] {
              const unsigned t = threadIdx.x;
              got[t] = {__shfl_sync(~0U, t, 5),    __shfl_xor_sync(~0U, t, 3),
                        __shfl_up_sync(~0U, t, 2), __ballot_sync(~0U, t % 16 == 1 ? 1 : 0),
                        __reduce_add_sync(~0U, t), __reduce_min_sync(~0U, t),
                        __reduce_max_sync(~0U, t)};
            }));
  EXPECT_THAT(got[1], testing::ElementsAre(5, 2, 1, 0x00020002, 496, 0, 31));
  EXPECT_THAT(got[40], testing::ElementsAre(37, 43, 38, 0x00020002, 1520, 32, 63));
}

TEST_P(Kernels, SharedMemoryStartsPoisonedInEveryBlock) {
  std::vector<unsigned> first(3);
  ASSERT_EQ(cudaSuccess, run({.blocks = 3}, [&] {
              if (threadIdx.x == 0) first[blockIdx.x] = std::exchange(shared_words()[9], 0);
            }));
  EXPECT_THAT(first, Each(0xffffffffU));
}

TEST_P(Kernels, ABarrierThatOneWarpSkipsIsReported) {
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [] {
              if (threadIdx.x < 32) __syncthreads();
            }));
  EXPECT_THAT(fault(), HasSubstr("not all threads reach"));
  EXPECT_THAT(fault(), HasSubstr("harness_test.cpp"));
}

TEST_P(Kernels, ThreadsAtDifferentBarriersAreReported) {
  const auto kernel = [] {
    if (threadIdx.x == 40) __syncthreads();
    if (threadIdx.x != 40) __syncthreads();
  };
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, kernel));
}

[[gnu::always_inline]] inline void inlined_barrier() { __syncthreads(); }
[[gnu::noinline]] void called_barrier() { __syncthreads(); }
[[gnu::noinline]] void nested_barrier() { called_barrier(); }

// Sends the threads below `split` through one call of `kHelper`, and the rest through another.
template <void (*kHelper)()>
cudaError_t split_between_calls(unsigned split) {
  return run({}, [split] {
    if (threadIdx.x < split) {  // NOLINT(bugprone-branch-clone)
      kHelper();
    } else {
      kHelper();
    }
  });
}

TEST_P(Kernels, ThreadsThatReachOneBarrierThroughDifferentCallsAreReported) {
  if (!kComparesCallPaths) GTEST_SKIP() << "call paths are compared only under GCC";
  for (const auto launch :
       {split_between_calls<inlined_barrier>, split_between_calls<called_barrier>,
        split_between_calls<nested_barrier>}) {
    for (const unsigned split : {1, 32}) {
      SetUp();
      EXPECT_EQ(cudaSuccess, launch(64));
      EXPECT_EQ(cudaErrorLaunchFailure, launch(split));
      EXPECT_THAT(fault(), HasSubstr("through different calls"));
    }
  }
}

TEST_P(Kernels, AShuffleThatOneLaneSkipsIsReported) {
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [] {
              if (threadIdx.x != 3) __shfl_sync(~0U, 1, 0);
            }));
}

using Faults = HarnessTest;

TEST_F(Faults, AMissingBarrierChangesTheResultInSomeOrder) {
  EXPECT_THAT(pass_along(32, false), testing::Contains(0xffffffffU));
  EXPECT_THAT(pass_along(-32U, false), Each(7U));
  settings().order = Order::kReversed;
  EXPECT_THAT(pass_along(-32U, false), testing::Contains(0xffffffffU));
}

TEST_F(Faults, ABlockThatCountsOnAnEarlierOneFailsInReverse) {
  std::vector<int> chain(5);
  const auto link = [&] {
    if (threadIdx.x == 0) chain[blockIdx.x + 1] = chain[blockIdx.x] + 1;
  };
  settings().order = Order::kReversed;
  ASSERT_EQ(cudaSuccess, run({.blocks = 4}, link));
  EXPECT_EQ(1, chain[4]);
}

TEST_F(Faults, AMisalignedVectorLoadIsReported) {
  std::array<uint4, 2> data{};
  const auto* odd = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(data.data()) + 8);
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [odd] { __ldg(odd); }));
  EXPECT_THAT(fault(), HasSubstr("misaligned"));
}

TEST_F(Faults, APartialMaskIsReported) {
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [] { __ballot_sync(0xffff, 1); }));
}

TEST_F(Faults, AWritePastSharedMemoryIsReported) {
  EXPECT_EQ(cudaErrorLaunchFailure,
            run({.shared_bytes = 128}, [] { shared_words()[threadIdx.x] = 0; }));
  EXPECT_THAT(fault(), HasSubstr("shared memory"));
}

TEST_F(Faults, LaunchLimitsAreEnforced) {
  EXPECT_EQ(cudaErrorInvalidConfiguration, run({.blocks = 0}, [] {}));
  EXPECT_EQ(cudaErrorInvalidConfiguration, run({.threads = 1056}, [] {}));
  EXPECT_EQ(cudaErrorInvalidConfiguration, run({.shared_bytes = (48 << 10) + 1}, [] {}));
  EXPECT_EQ(cudaSuccess, run({.threads = 1024, .shared_bytes = 48 << 10}, [] {}));
}

TEST_F(Faults, AFailureSticksUntilReset) {
  ASSERT_EQ(cudaErrorLaunchFailure, run({}, [] { __ballot_sync(1, 1); }));
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [] {}));
  reset();
  EXPECT_THAT(pass_along(32, true), Each(7U));
}

class Runtime : public HarnessTest {
 protected:
  void SetUp() override {
    reset();
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(reinterpret_cast<void**>(&device), 2 * sizeof(int));
    cudaMallocHost(reinterpret_cast<void**>(&pinned), sizeof(int));
  }
  void TearDown() override {
    reset();
    cudaFree(device);
    cudaFreeHost(pinned);
  }
  cudaError_t send(int value) {
    *pinned = value;
    return cudaMemcpyAsync(device, pinned, sizeof(int), cudaMemcpyHostToDevice, stream);
  }
  int fetch(cudaStream_t from) {
    int value = 0;
    EXPECT_EQ(cudaSuccess,
              cudaMemcpyAsync(&value, device, sizeof value, cudaMemcpyDeviceToHost, from));
    return value;
  }

  cudaStream_t stream = nullptr;
  int* device = nullptr;
  int* pinned = nullptr;
};

TEST_F(Runtime, APinnedBufferThatIsReusedTooSoonDeliversTheWrongValue) {
  ASSERT_EQ(cudaSuccess, send(1));
  *pinned = 2;
  EXPECT_EQ(2, fetch(stream));
}

TEST_F(Runtime, StreamsAreOrderedByEventsAlone) {
  ASSERT_EQ(cudaSuccess, send(1));
  EXPECT_EQ(-1, fetch(nullptr));
  cudaEvent_t sent = nullptr;
  cudaEventCreateWithFlags(&sent, cudaEventDisableTiming);
  cudaEventRecord(sent, stream);
  EXPECT_EQ(cudaErrorNotReady, cudaEventQuery(sent));
  cudaStreamWaitEvent(nullptr, sent);
  EXPECT_EQ(1, fetch(nullptr));
  EXPECT_EQ(cudaSuccess, cudaEventQuery(sent));
  cudaEventDestroy(sent);
}

TEST_F(Runtime, AGraphRunsOnlyWhenLaunchedAndReadsMemoryAfresh) {
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  start({.stream = stream}, [counter = device] { atomicAdd(counter, 1); });
  ASSERT_EQ(cudaSuccess, cudaStreamEndCapture(stream, &graph));
  EXPECT_EQ(-1, fetch(stream));
  send(100);
  cudaGraphLaunch(graph, stream);
  cudaGraphLaunch(graph, stream);
  EXPECT_EQ(228, fetch(stream));
  cudaGraphDestroy(graph);
}

TEST_F(Runtime, WaitsAndAllocationsBreakACapture) {
  int pageable = 0;
  void* more = nullptr;
  const std::vector<std::function<cudaError_t()>> calls = {
      [&] { return cudaMalloc(&more, 8); },
      [&] { return cudaFree(device); },
      [&] { return cudaStreamSynchronize(stream); },
      [&] { return cudaDeviceSynchronize(); },
      [&] { return cudaMemcpyAsync(device, &pageable, 4, cudaMemcpyHostToDevice, stream); },
  };
  for (const auto& forbidden : calls) {
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    EXPECT_EQ(cudaErrorStreamCaptureUnsupported, forbidden());
    EXPECT_EQ(cudaErrorStreamCaptureInvalidated, cudaStreamEndCapture(stream, &graph));
  }
}

TEST_F(Runtime, OverrunsOfDeviceMemoryAreReported) {
  EXPECT_EQ(cudaErrorInvalidValue,
            cudaMemcpyAsync(device + 1, device, 8, cudaMemcpyDeviceToDevice, stream));
  EXPECT_EQ(cudaErrorLaunchFailure, run({}, [words = device] { atomicExch(words + 2, 0); }));
  EXPECT_THAT(fault(), HasSubstr("past the end of 8 allocated bytes"));
}

TEST_F(Runtime, TheHostCannotTouchDeviceMemory) {
  EXPECT_DEATH(*static_cast<volatile int*>(device) = 1, "");
}

}  // namespace
}  // namespace harness
