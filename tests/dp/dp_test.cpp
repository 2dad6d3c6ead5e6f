// The logic of dp/, with threads for ranks. The tests in Python run it on real processes.
#include <gmock/gmock.h>

#include <numeric>

#include "dp/group/channel.h"
#include "runner/outputs/assemble.h"
#include "runner/outputs/manifest.h"
#include "samedraw/dp/merged_batch.h"
#include "samedraw/dp/outputs.h"
#include "samedraw/dp/sharded_runner.h"
#include "tests/dp/ranks.h"

namespace samedraw::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

auto refuses(const std::string& cause) {
  return ThrowsMessage<std::invalid_argument>(HasSubstr(cause));
}

std::vector<int> numbers(int begin, int end) {
  std::vector<int> all(end - begin);
  std::iota(all.begin(), all.end(), begin);
  return all;
}

// Host memory that passes for a GPU's, so that the paths for one run here.
class PretendGpu final : public Backend {
 public:
  [[nodiscard]] Device device() const override { return {Device::Kind::cuda}; }
  Buffer allocate(std::size_t bytes) override { return host_->allocate(bytes); }
  void upload(void* to, const void* from, std::size_t bytes) override { copy(to, from, bytes); }
  void download(void* to, const void* from, std::size_t bytes) override {
    ++waits;
    copy(to, from, bytes);
  }
  void copy_rows(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                 std::size_t bytes, std::size_t rows) override {
    host_->copy_rows(to, to_pitch, from, from_pitch, bytes, rows);
  }
  void fill(void* to, std::uint32_t word, std::size_t words) override {
    host_->fill(to, word, words);
  }
  void reserve(const ScratchNeeds& /*needs*/) override {}
  [[nodiscard]] std::size_t scratch_bytes() const override { return 0; }
  void run(const StepJob& job) override { host_->run(job); }
  void run(const ScoreJob& job) override { host_->run(job); }
  void run(const ScoreMergeJob& job) override { host_->run(job); }
  void run(const GradientJob& job) override { host_->run(job); }
  void run(const ShardJob& job) override { host_->run(job); }
  void run(const AppendJob& job) override { host_->run(job); }
  void run(const TruncateJob& job) override { host_->run(job); }
  void run(const DraftJob& job) override { host_->run(job); }

  int waits = 0;

 private:
  std::shared_ptr<Backend> host_ = make_cpu_backend();
};

TEST(Packing, ASavedOutputHasTheSameLists) {
  for (const std::vector<int>& batch : {numbers(-1, 32), numbers(0, 0), numbers(0, 1)}) {
    const Output output = sample_requests(batch);
    EXPECT_EQ(from_bytes(to_bytes(output)).tolists(), output.tolists());
  }
}

TEST(Packing, AnOutputOnAGpuIsSavedAsOneOnTheCpuIs) {
  Output output = sample_requests(numbers(-1, 32));
  const Bytes expected = to_bytes(output);
  output.backend = std::make_shared<PretendGpu>();
  EXPECT_EQ(to_bytes(output), expected);
}

TEST(Packing, EveryShorterOrLongerBufferIsRefused) {
  Bytes saved = to_bytes(sample_requests({4, -1, 15}));
  for (std::size_t size = 0; size < saved.size(); ++size) {
    EXPECT_THROW(from_bytes(ByteSpan(saved).first(size)), std::invalid_argument) << size;
  }
  saved.resize(saved.size() + 4);
  EXPECT_THAT([&] { from_bytes(saved); }, refuses("bytes of results, but has"));
}

TEST(Packing, AnIdOutsideTheVocabularyIsRefused) {
  const Output output = sample_requests({2});
  output.outcomes().token_ids[0] = kVocabSize;
  EXPECT_THAT([&] { from_bytes(to_bytes(output)); }, refuses("token id 37"));
}

TEST(Packing, TheUnusedRoomOfAKeptSetIsLeftOut) {
  Runner runner({.vocab_size = 5000});
  SamplingParams params;
  params.min_p = 0.5;
  params.return_sampling_mask = true;
  runner.add_request("a", {}, params);
  std::vector<float> row(5000);
  row[0] = row[1] = row[2] = 5;
  const Output output = runner.step({"a"}, {row.data(), DType::float32, 1, 5000});
  EXPECT_GT(output.manifest->bytes(), 4 * 4096);
  EXPECT_LT(to_bytes(output).size(), 100);
  EXPECT_EQ(from_bytes(to_bytes(output)).tolists().logprobs[0]->at(0).kept_token_ids,
            (TokenIds{0, 1, 2}));
}

TEST(Packing, ParametersArriveAsTheyWereSent) {
  SamplingParams params;
  params.seed = UINT64_MAX - 1;
  params.top_p = 0.1;
  params.logit_bias = {{3, -Range::kNone}};
  params.bad_words_token_ids = {{1}, {2, 3}};
  params.allowed_token_ids = TokenIds{5};
  params.prompt_logprob_token_ids = TokenLists{{4, -1}, {}};
  params.repetition_detection = RepetitionDetection{1, 2, 3};
  params.filter_order = filter_preset("llama.cpp");
  params.thinking_params = ThinkingParams{.top_k = 4, .p_less = true};
  params.exponential_decay_length_penalty = LengthPenalty{2, 1.5};
  params.completion_index = 3;
  const auto read = dp::decode<SamplingParams>(dp::encode(params), "parameters");
  EXPECT_EQ(read.completion_index, 3);
  for_each_field([&](const Field& field, auto member) {
    if constexpr (!std::is_same_v<decltype(member), decltype(&SamplingParams::logits_processors)>) {
      EXPECT_TRUE(read.*member == params.*member) << field.name;
    }
  });
}

TEST(Outputs, MergedPartsHaveTheBytesOfOneRunnersOutput) {
  const std::vector<Output> parts = {sample_requests({0, -1}), sample_requests({}),
                                     sample_requests({16}), sample_requests(numbers(1, 16))};
  std::vector<int> all = numbers(1, 16);
  all.insert(all.begin(), {0, -1, 16});
  EXPECT_EQ(to_bytes(dp::merge(parts)), to_bytes(sample_requests(all)));
}

TEST(Outputs, SplitGivesEachListItsRequestsInItsOrder) {
  const std::vector<Output> parts = dp::split(sample_requests(numbers(-1, 16)),
                                              {{"request 15", {}, "request 4", "request 5"}, {}});
  EXPECT_EQ(parts[0].tolists(), sample_requests({15, -1, 4, 5}).tolists());
  EXPECT_EQ(parts[0].manifest->entries.size(), 4);
  EXPECT_EQ(parts[1].tolists(), Lists{});
}

TEST(Outputs, ARequestThatIsUnknownOrInTwoPartsIsRefused) {
  const Output output = sample_requests({1});
  EXPECT_THAT([&] { dp::merge(std::vector{output, output}); }, refuses("both part 0 and part 1"));
  EXPECT_THAT([&] { dp::split(output, {{"other"}}); }, refuses("'other' is not in out"));
  EXPECT_THAT([&] { dp::split(output, {{"request 1"}, {"request 1"}}); }, refuses("repeated"));
}

TEST(Gather, TakesOneCollectiveWhenAllFitsInTheFramesAndElseTwo) {
  for (const int last : {3, 200}) {
    const Lists expected = sample_requests(numbers(0, last)).tolists();
    const auto work = [&](const GroupPtr& group) {
      const std::array<int, 4> starts = {0, 1, 1, last};
      const Output own = sample_requests(numbers(starts[group->rank()], starts[group->rank() + 1]));
      EXPECT_EQ(dp::gather(*group, own)->tolists(), expected);
      EXPECT_EQ(group->traffic().collectives, last == 3 ? 1 : 2);
      EXPECT_EQ(dp::gather(*group, own, 1).has_value(), group->rank() == 1);
    };
    EXPECT_THAT(on_ranks(3, work), Each(""));
  }
}

TEST(Gather, OnAGpuOnlyIdsCrossOnTheHostAndNothingWaits) {
  Mesh devices(2);
  const auto on_gpu = [&](int rank, dp::GroupOptions& options) {
    options.backend = std::make_shared<PretendGpu>();
    options.device = devices.collective(rank);
  };
  const auto work = [&](const GroupPtr& group) {
    const std::vector<int> batch = group->rank() == 0 ? numbers(0, 40) : numbers(40, 42);
    Output own = sample_requests(batch);
    own.backend = group->backend();
    const Output all = *dp::gather(*group, own);
    EXPECT_EQ(group->traffic().collectives, 2);
    const Output part = dp::scatter(*group, &all, {{}, {"request 7", "request 40"}});
    EXPECT_EQ(dynamic_cast<PretendGpu&>(*group->backend()).waits, 0);
    EXPECT_EQ(all.tolists(), sample_requests(numbers(0, 42)).tolists());
    EXPECT_EQ(part.tolists(),
              sample_requests(group->rank() == 0 ? numbers(0, 0) : std::vector{7, 40}).tolists());
  };
  EXPECT_THAT(on_ranks(2, work, on_gpu), Each(""));
}

TEST(Group, RanksOfDifferentVersionsAllSaySo) {
  const auto errors = on_ranks(
      3, [](const GroupPtr& group) { dp::gather(*group, sample_requests({})); },
      [](int rank, dp::GroupOptions& options) { options.version = rank == 2 ? "9.1" : "9.0"; });
  EXPECT_THAT(errors,
              Each("ranks disagree on samedraw's version: rank 0 has 9.0, but rank 2 has 9.1"));
}

TEST(Group, ALongErrorReachesEveryRankAndTheGroupGoesOn) {
  const auto work = [](const GroupPtr& group) {
    const auto prepare = [&](dp::Round& /*round*/) {
      if (group->rank() == 1) refuse("the cause", std::string(10000, '.'));
    };
    EXPECT_THAT([&] { group->channel().exchange("a call", prepare); },
                refuses("rank 1: the cause"));
    EXPECT_EQ(dp::gather(*group, sample_requests({group->rank()}))->tolists(),
              sample_requests({0, 1}).tolists());
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(Group, AClaimThatOnlySomeRanksStateIsRefusedByAll) {
  const auto work = [](const GroupPtr& group) {
    group->channel().exchange("a call", [&](dp::Round& round) {
      if (group->rank() == 1) round.agree("the extra", 5);
    });
  };
  EXPECT_THAT(on_ranks(3, work), Each(HasSubstr("rank 0 has nothing, but rank 1 has 5")));
}

TEST(Group, LongClaimsAreShownWhereTheyDifferAndTheGroupGoesOn) {
  const auto work = [](const GroupPtr& group) {
    const std::string around(5000, '.');
    const auto prepare = [&](dp::Round& round) {
      round.agree("the text", around + (group->rank() == 2 ? "odd" : "usual") + around);
    };
    EXPECT_THAT([&] { group->channel().exchange("a call", prepare); },
                ThrowsMessage<std::invalid_argument>(
                    ::testing::ContainsRegex("text: rank 0 has \\.+usual.*rank 2 has \\.+odd")));
    dp::gather(*group, sample_requests({group->rank()}));
  };
  EXPECT_THAT(on_ranks(3, work), Each(""));
}

TEST(Group, AfterADamagedHeaderEveryCallFailsAtOnce) {
  const auto zeros = [](const dp::Transfer& transfer) {
    std::fill_n(transfer.received, dp::kFrameBytes, std::byte{});
  };
  dp::Group group({std::make_shared<dp::CallbackCollective>(0, 1, zeros)});
  const auto call = [&] { dp::gather(group, sample_requests({})); };
  EXPECT_THAT(call, refuses("the header from rank 0 is damaged"));
  EXPECT_THAT(call, ThrowsMessage<std::runtime_error>(HasSubstr("must be replaced")));
  EXPECT_EQ(group.traffic().collectives, 1);
}

TEST(Group, AMessageOverTheLimitIsRefusedByEveryRank) {
  const auto errors = on_ranks(
      2,
      [](const GroupPtr& group) {
        dp::gather(*group, sample_requests(numbers(0, group->rank() * 50)));
      },
      [](int /*rank*/, dp::GroupOptions& options) { options.max_message_bytes = 1000; });
  EXPECT_THAT(errors, Each(HasSubstr("rank 1: the bytes sent to one rank must be in [0, 1000]")));
}

TEST(Group, AfterARankIsLostEveryCallFailsAtOnce) {
  const auto work = [](const GroupPtr& group) {
    if (group->rank() == 1) return;
    for (int call = 0; call < 2; ++call) {
      EXPECT_THAT([&] { dp::gather(*group, sample_requests({})); },
                  ThrowsMessage<std::runtime_error>(HasSubstr("rank 1 is gone")));
    }
    EXPECT_EQ(group->traffic().collectives, 1);
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(MergedBatch, EachRankIsPaddedToTheStrideAndABadPartChangesNothing) {
  const auto work = [](const GroupPtr& group) {
    Runner runner({.vocab_size = kVocabSize});
    const std::string id = id_of_request(group->rank());
    const dp::RankStep step{{id}, {TokenIds(group->rank(), 5)}, {{id, {1}, {}}}};
    if (const auto batch = dp::gather_requests(*group, &runner, step, 3)) {
      EXPECT_EQ(batch->req_ids,
                (std::vector<dp::OwnedReqId>{"request 0", {}, {}, "request 1", {}}));
      EXPECT_EQ(batch->draft_token_ids, (TokenLists{{}, {}, {}, {5}, {}}));
    }
    const dp::RankStep bad{.added = {{"new " + id, {}, {}, {group->rank() * 99}}}, .removed = {id}};
    EXPECT_THAT([&] { dp::gather_requests(*group, &runner, bad); },
                refuses("rank 1: cannot add request 'new request 1': output_token_ids"));
    EXPECT_EQ(runner.size(), group->rank() == 0 ? 2 : 0);
    EXPECT_EQ(runner.contains("request 1"), group->rank() == 0);
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(MergedBatch, AnErrorHasItsTypeOnEveryRank) {
  const auto work = [](const GroupPtr& group) {
    Runner runner({.vocab_size = kVocabSize, .max_num_reqs = 1});
    const std::string id = id_of_request(group->rank());
    const auto add = [&](const SamplingParams& params) {
      dp::gather_requests(*group, &runner, {.added = {{id, {1}, params}}});
    };
    EXPECT_THROW(add({.top_p = 2}), ParameterError);
    EXPECT_THROW(add({}), RunnerFullError);
  };
  EXPECT_THAT(on_ranks(2, work), Each(""));
}

TEST(MergedBatch, WhatOnlyTheRankThatSamplesFindsReachesTheOthersAtTheirNextCall) {
  const auto work = [](const GroupPtr& group) {
    Runner runner({.vocab_size = kVocabSize});
    dp::gather_requests(*group, &runner, {.req_ids = {{}}}, {}, 0, dp::OnError::fail);
    dp::scatter(*group, nullptr, {});
  };
  const auto damage = [](int rank, dp::GroupOptions& options) {
    if (rank != 0) return;
    options.host = std::make_shared<dp::CallbackCollective>(
        0, 2, [real = options.host, first = true](const dp::Transfer& transfer) mutable {
          real->all_to_all(transfer);
          std::byte* end = transfer.received + 2 * dp::kFrameBytes;
          while (*--end == std::byte{}) continue;
          if (std::exchange(first, false)) *end = std::byte{99};  // the number of entries
        });
  };
  EXPECT_THAT(on_ranks(2, work, damage), Each(HasSubstr("the step from rank 1 is damaged")));
}

TEST(ShardedRunner, SlicesGiveWholeRowsEvenWhenARankHasOnlyPadding) {
  constexpr int kColumns = 16;
  const auto work = [](const GroupPtr& group) {
    dp::ShardedRunner runner({.vocab_size = kVocabSize, .seed = 1 + group->rank()}, group,
                             dp::Layout::vocab);
    for (const int number : {2, 3, 9}) {
      runner.add_request(id_of_request(number), TokenIds{1, 2, 3, 4}, params_of_request(number));
    }
    const Rows rows({9, -1, 2, 3, 0});  // the last only gives the slices something to run into
    Logits slice = rows.logits();
    slice.data = static_cast<const float*>(slice.data) + group->rank() * kColumns;
    slice.rows = 4;
    EXPECT_EQ(to_bytes(runner.step({"request 9", {}, "request 2", "request 3"}, {slice, kColumns})),
              to_bytes(sample_requests({9, -1, 2, 3})));
    EXPECT_EQ(runner.owner("request 9"), 2);
  };
  EXPECT_THAT(on_ranks(4, work), Each(""));
}

}  // namespace
}  // namespace samedraw::testing
