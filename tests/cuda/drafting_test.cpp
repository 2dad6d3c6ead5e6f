// Proposals and batch processors: their launches, waits, graphs and memory.
#include <gmock/gmock.h>

#include "runner/outputs/manifest.h"
#include "streams.h"

namespace samedraw::cuda {
namespace {

using harness::counters;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kVocab = 515;

class CudaDrafting : public harness::HarnessTest {
 protected:
  void SetUp() override {
    HarnessTest::SetUp();
    harness::lend(drafts_.data(), sizeof drafts_);
  }

  static Twins two_requests() {
    Twins twins(kVocab);
    twins.add("a", {.top_k = 50, .frequency_penalty = 1, .logprobs = 2});
    twins.add("b", {.dry_multiplier = 2});
    return twins;
  }

  [[nodiscard]] ProposeOptions after_drafts() const {
    return {.draft_token_ids = {drafts_.data(), 2, 3, 3}};
  }

 private:
  std::array<std::int32_t, 6> drafts_ = {0, 1, -1, 3, 1, 2};
};

TEST_F(CudaDrafting, AProposalWaitsForNothingAndEarlierDraftsCostTwoLaunches) {
  Twins twins = two_requests();
  const TestLogits logits(2, kVocab, 0);
  const std::vector<ReqId> ids = {"a", "b"};
  const Output expected = twins.cpu.propose(ids, logits.view(), after_drafts());
  expect_same_bits(expected, twins.gpu.propose(ids, logits.view(), after_drafts()));
  const harness::Counters before = counters();
  const std::size_t bytes = twins.gpu.memory_bytes();
  twins.gpu.propose(ids, logits.view());
  EXPECT_EQ(2, counters().launches - before.launches);
  for (int i = 0; i < 100; ++i) twins.gpu.propose(ids, logits.view(), after_drafts());
  EXPECT_EQ(402, counters().launches - before.launches);
  EXPECT_EQ(before.host_waits, counters().host_waits);
  EXPECT_EQ(bytes, twins.gpu.memory_bytes());
  twins.step(ids, logits.view());
}

TEST_F(CudaDrafting, ACapturedProposalReplaysForTheFirstEntriesOfALargerBatch) {
  const TestLogits logits(2, kVocab, 0);
  cudaStream_t stream = new_stream();
  StreamAllocator torch{stream};
  RunnerConfig config = Twins::configure(kVocab, kGpu);
  config.allocate_output = [block = torch.function()(1024)](std::size_t) { return block; };
  config.stream = stream;
  Runner gpu(config);
  const auto idle = gpu.prepare_proposal({ReqId(), ReqId()}, 3);
  Output out;
  cudaGraph_t graph =
      capture(stream, [&] { out = gpu.propose(idle, logits.view(), after_drafts()); });

  Runner cpu(Twins::configure(kVocab, {}));
  for (Runner* runner : {&cpu, &gpu}) {
    runner->add_request("a", TokenIds{1}, {.frequency_penalty = 1});
    runner->add_request("b", TokenIds{1}, {.dry_multiplier = 2});
  }
  const TokenIds filler(2 * 60, 2);
  harness::lend(filler.data(), 4 * filler.size());
  for (int round = 0; round < 8; ++round) {  // The histories outgrow their first memory.
    const std::vector<ReqId> ids = {round % 2 == 0 ? "a" : "b", round % 2 == 0 ? "b" : "a"};
    for (Runner* runner : {&cpu, &gpu}) runner->append(ids, {filler.data(), 2, 60, 60});
    gpu.prepare_proposal({ids[0], ids[1], {}, {}}, 3);
    cudaGraphLaunch(graph, stream);
    const Output expected = cpu.propose(ids, logits.view(), after_drafts());
    const std::size_t bytes = expected.manifest->bytes();
    EXPECT_EQ(words_of(*expected.backend, expected.buffer, bytes),
              words_of(*out.backend, out.buffer, bytes));
  }
  cudaGraphDestroy(graph);
}

TEST_F(CudaDrafting, ABatchProcessorWorksOnTheDeviceWithNoWaitAndCannotBeCaptured) {
  Twins twins = two_requests();
  const TestLogits logits(2, kVocab, 0);
  cudaStream_t stream = new_stream();
  twins.gpu.set_stream(stream);
  const RunOptions favour_7{.batch_processor = [&](const EditedRows& rows) {
    harness::start({.threads = 32, .stream = stream}, [data = rows.data()] {
      if (threadIdx.x < 2) data[threadIdx.x * kVocab + 7] = 1000;
    });
  }};
  twins.gpu.reserve();
  const std::int64_t waits = counters().host_waits;
  const Output out = twins.gpu.step({"a", "b"}, logits.view(), favour_7);
  EXPECT_EQ(waits, counters().host_waits);
  EXPECT_EQ((std::vector<TokenIds>{{7}, {7}}), out.tolists().sampled_token_ids);

  const auto batch = twins.gpu.prepare({"a", "b"});
  cudaGraphDestroy(capture(stream, [&] {
    EXPECT_THAT([&] { twins.gpu.run(batch, logits.view(), favour_7); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("cannot be captured")));
  }));
}

}  // namespace
}  // namespace samedraw::cuda
