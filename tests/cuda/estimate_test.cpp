// The first read's estimate of a row's mass. Each request's top-p is set so near the value at which
// its token changes that bounds which miss the true mass would give the other token.
#include <numeric>

#include "sampling/row/narrow.h"
#include "twins.h"

namespace samedraw::cuda {
namespace {

constexpr int kVocab = 4112;
const TokenIds kPrompt = {0, 1, 2, 3000};

class Estimate : public harness::HarnessTest {
 protected:
  static void expect_parity_near_the_edge(SamplingParams params, const Logits& logits,
                                          const IntMatrix& grammar = {}) {
    const RunOptions run{.grammar_bitmask = grammar};
    Twins twins(static_cast<int>(logits.stride));
    const auto token_at = [&](double top_p) {
      params.top_p = top_p;
      twins.cpu.add_request("probe", kPrompt, params);
      const Lists lists = twins.cpu.step({"probe"}, logits, run).tolists();
      twins.cpu.remove_request("probe");
      return lists.sampled_token_ids.at(0).at(0);
    };
    double low = 0.5;
    double high = 0.99;
    for (int seed = 0; seed == 0 || token_at(low) == token_at(high); ++seed) {
      ASSERT_LT(seed, 200) << "top-p never changes this row's token";
      params.seed = seed;
    }
    for (const int token = token_at(high); high - low > 1e-9;)
      (token_at((low + high) / 2) == token ? high : low) = (low + high) / 2;
    for (const double top_p : {low, high, low * (1 - 3e-4), high * (1 + 3e-4)}) {
      SCOPED_TRACE(top_p);
      params.top_p = top_p;
      twins.add("a", params, kPrompt);
      twins.step({"a"}, logits, run);
      twins.both([](Runner& runner) { runner.remove_request("a"); });
    }
  }

  // A row like a model's, whose tail holds some of the mass.
  template <class F>
  static std::vector<float> row_of(F change, int size = kVocab) {
    const TestLogits bits(1, size, 0);
    const Row model{bits.view().data, DType::bfloat16, size};
    std::vector<float> row(size);
    for (int id = 0; id < size; ++id) row[id] = change(model.stored(id), id);
    return row;
  }

  static Logits view(const std::vector<float>& row) {
    return {row.data(), DType::float32, 1, std::ssize(row)};
  }
};

TEST_F(Estimate, HoldsForEveryTypeAndWidth) {
  for (const int size : {kVocab, kVocab - 5}) {
    const std::vector<float> row = row_of([](float x, int /*id*/) { return x * 1.001F; }, size);
    expect_parity_near_the_edge({}, view(row));
    for (const DType dtype : {DType::bfloat16, DType::float16}) {
      std::vector<std::uint16_t> halves(size);
      for (int id = 0; id < size; ++id) OutRow{halves.data(), dtype}.set(id, row[id]);
      expect_parity_near_the_edge({.temperature = 0.8}, {halves.data(), dtype, 1, size});
    }
  }
}

TEST_F(Estimate, HoldsForLogitsFarFromZeroOrMissing) {
  for (const float shift : {-40.0F, 2700.0F, -2700.0F, 2900.0F, -70000.0F}) {
    SCOPED_TRACE(shift);
    expect_parity_near_the_edge({}, view(row_of([=](float x, int /*id*/) { return x + shift; })));
  }
  for (const float hole : {-kInfinity, NAN, -1e30F}) {
    SCOPED_TRACE(hole);
    const auto punch = [=](float x, int id) { return id % 7 == 6 || id >= 2048 ? hole : x; };
    expect_parity_near_the_edge({}, view(row_of(punch)));
  }
}

TEST_F(Estimate, FollowsEdits) {
  const std::vector<float> row = row_of([](float x, int id) { return id == 9 ? 24 : x; });
  const std::vector<std::int32_t> words(words_for(kVocab), 0x3ff7fffb);
  TokenIds most(kVocab - 12);
  std::iota(most.begin(), most.end(), 10);
  SamplingParams many_biases;
  for (const int id : most) many_biases.logit_bias[id] = id % 3 * 0.5;
  many_biases.logit_bias[9] = -5;
  const std::vector<SamplingParams> requests = {
      {.repetition_penalty = 1.2, .logit_bias = {{9, -5.0}, {2, 1.0}, {700, 11.0}}},
      {.temperature = 0.3, .logit_bias = {{9, -100.0}}},  // nearly all of the mass is taken away
      {.logit_bias = {{9, 30.0}, {4000, 45.0}, {4001, 45.0}, {4002, 45.0}}},
      {.allowed_token_ids = most},
      {.logit_bias = {{9, 1.0}}, .bad_words_token_ids = {{9}, {3000, 1}}},
      many_biases,
  };
  for (std::size_t i = 0; i < requests.size(); ++i) {
    SCOPED_TRACE(i);
    expect_parity_near_the_edge(requests[i], view(row));
    expect_parity_near_the_edge(requests[i], view(row), {words.data(), 1, words_for(kVocab), 0});
  }
}

}  // namespace
}  // namespace samedraw::cuda
