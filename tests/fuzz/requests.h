// Parameters and logits from a fuzzer's bytes, and what must hold of any result.
#pragma once

#include <cmath>
#include <random>
#include <stdexcept>

#include "samedraw/runner.h"
#include "tests/fuzz/input.h"

namespace samedraw::fuzz {

// Makes values of each parameter type: mostly usual ones, often extreme, sometimes invalid.
class Values {
 public:
  Values(Input& input, int vocab_size) : in_(input), vocab_size_(vocab_size) {}

  SamplingParams params() {
    int num_fields = 0;
    for_each_field([&](const Field& /*field*/, auto /*member*/) { ++num_fields; });
    SamplingParams params;
    for (int n = in_.below(16); n > 0; --n) {
      int index = in_.below(num_fields);
      for_each_field([&](const Field& /*field*/, auto member) {
        if (index-- == 0) fill(params.*member);
      });
    }
    return params;
  }

  // Mostly the first few ids, so that histories repeat and lists match them.
  std::int32_t id() {
    const int choice = in_.below(256);
    if (choice == 255) return in_.bits<std::int32_t>();
    return choice < 192 ? choice % 4 % vocab_size_ : in_.below(vocab_size_);
  }

  TokenIds ids(int most) {
    TokenIds ids(in_.below(most + 1));
    for (std::int32_t& token : ids) token = id();
    return ids;
  }

 private:
  void fill(bool& value) { value = true; }
  void fill(Seed& value) { value = Seed{in_.bits<std::int64_t>()} * (1 + in_.below(3)); }
  void fill(LogprobsMode& value) { value = static_cast<LogprobsMode>(in_.below(6)); }
  void fill(TokenIds& value) { value = ids(6); }
  void fill(TokenLists& value) { value.push_back(ids(4)); }
  void fill(PromptTokenIds& value) {
    in_.one_in(4) ? fill(value.by_place) : fill(value.everywhere);
  }
  void fill(LogitBias& value) { fill(value[id()]); }

  void fill(double& value) {
    constexpr std::array kEdges = {0.0,         1.0,    1e-5,    1e-45, 5e-324,
                                   1 - 0x1p-53, 3.4e38, -3.4e38, -1.0,  20.0};
    const int choice = in_.below(8);
    if (choice < 5) value = in_.below(256) / (choice < 4 ? 256.0 : 16.0);
    if (choice == 5) value = in_.pick(kEdges);
    if (choice == 6) value = in_.bits<float>();
    if (choice == 7) value = in_.bits<double>();
  }

  void fill(Int& value) {
    constexpr std::array<Int, 6> kEdges = {-1,           INT32_MAX, Int{1} << 31,
                                           Int{1} << 32, INT64_MAX, INT64_MIN};
    const int choice = in_.below(8);
    if (choice < 5) value = in_.below(8);
    if (choice == 5) value = in_.below(vocab_size_ + 2);
    if (choice == 6) value = in_.pick(kEdges);
    if (choice == 7) value = in_.bits<Int>();
  }

  void fill(RepetitionDetection& value) {
    fill(value.min_pattern_size);
    fill(value.max_pattern_size);
    fill(value.min_count);
    value.end_thinking = in_.one_in(2);
  }

  void fill(LengthPenalty& value) {
    fill(value.start);
    fill(value.factor);
  }

  void fill(ThinkingParams& value) {
    for_each_thinking_field([&](const char* /*name*/, auto member) {
      if (in_.one_in(8)) fill(value.*member);
    });
  }

  void fill(FilterOrder& value) {
    for (int n = in_.below(4); n > 0; --n)
      value.push_back(static_cast<Stage>(kFirstFilter - 1 + in_.below(kNumFilters + 2)));
  }

  void fill(std::vector<LogitsProcessor>& value) {
    const auto fails_at = static_cast<std::size_t>(in_.below(16));
    const auto logit = in_.bits<float>();
    value.emplace_back([=](auto /*prompt*/, auto output, std::span<float> row) {
      if (output.size() == fails_at) throw std::runtime_error("as planned");
      row[output.size() % row.size()] = logit;
    });
  }

  template <class T>
  void fill(std::optional<T>& value) {
    fill(value.emplace());
  }

  Input& in_;
  int vocab_size_;
};

inline RunnerConfig config_from(Input& in) {
  // Rarely more tokens than a selection can list, since such rows are slow under the sanitizers.
  RunnerConfig config{.vocab_size = 1 + (in.one_in(64) ? in.below(20000) : in.below(300)),
                      .max_num_reqs = 3,
                      .seed = 1};
  Values values(in, config.vocab_size);
  config.eos_token_ids = values.ids(1);
  config.stop = !in.one_in(4);
  config.on_nan = in.one_in(4) ? OnNan::fail : OnNan::mask;
  if (in.one_in(4)) config.max_model_len = in.below(32);
  if (in.one_in(8)) config.memory_limit = 64 * in.below(256);
  if (in.one_in(2)) {
    config.think_start_ids = values.ids(2);
    config.think_end_ids = values.ids(2);
    config.think_closing_ids = values.ids(3);
  }
  return config;
}

// Rows with any bits, in memory with no slack around them, and perhaps a grammar bitmask.
class Rows {
 public:
  Rows(Input& in, int rows, int vocab_size)
      : dtype_(static_cast<DType>(in.below(3))),
        size_(vocab_size),
        stride_(vocab_size + in.below(3)) {
    std::minstd_rand engine(in.below(256));
    const auto random = [&] { return static_cast<std::uint32_t>(engine() << 16 ^ engine()); };
    // Each value is one of four patterns, with some of its bits made random.
    std::array<std::uint32_t, 4> patterns{};
    for (std::uint32_t& pattern : patterns) {
      pattern = in.one_in(2) ? in.bits<std::uint32_t>() : in.pick(kPatterns);
    }
    const auto noise = static_cast<std::uint32_t>((std::uint64_t{1} << in.below(33)) - 1);
    const std::uint32_t rarity = 1U << in.below(10);
    const std::size_t width = size_of(dtype_);
    bytes_.resize(rows == 0 ? 0 : ((rows - 1) * stride_ + size_) * width);
    for (std::size_t at = 0; at < bytes_.size(); at += width) {
      const std::uint32_t bits =
          patterns[random() % rarity == 0 ? random() % 4 : 0] ^ (random() & noise);
      const std::uint32_t narrowed = bits >> (32 - 8 * width);
      std::memcpy(&bytes_[at], &narrowed, width);
    }
    if (in.one_in(4)) {
      const auto allowed = in.bits<std::uint32_t>();
      mask_.resize(static_cast<std::size_t>(rows) * words());
      for (std::int32_t& word : mask_) word = static_cast<std::int32_t>(random() & allowed);
    }
  }

  [[nodiscard]] Logits logits(int first, int count) const {
    return {Logits{bytes_.data(), dtype_, 0, stride_}.row(first), dtype_, count, stride_};
  }

  [[nodiscard]] IntMatrix bitmask(int first, int count) const {
    return mask_.empty() ? IntMatrix{}
                         : IntMatrix{mask_.data() + first * words(), count, words(), words()};
  }

 private:
  static constexpr std::array<std::uint32_t, 8> kPatterns = {
      0x40000000, 0xc0000000, 0, 0x80000000, 0x7f800000, 0xff800000, 0x7f7fffff, 0xff7fffff};

  [[nodiscard]] std::int64_t words() const { return (size_ + 31) / 32; }

  DType dtype_;
  int size_;
  int stride_;
  std::vector<std::byte> bytes_;
  std::vector<std::int32_t> mask_;
};

inline void check_entry(const TokenLogprobs& entry, int vocab_size) {
  const auto check = [=](int id, float value) {
    require(id >= 0 && id < vocab_size, "reported ids are in the vocabulary");
    require(value < INFINITY, "no value is NaN or +inf");
  };
  check(entry.token_id, entry.logprob);
  for (const auto& [id, value] : entry.top) check(id, value);
  for (const auto& [id, value] : entry.named) check(id, value);
  require(entry.rank >= 1 && entry.rank <= vocab_size, "a rank counts tokens");
  require(std::is_sorted(entry.top.begin(), entry.top.end(),
                         [](auto a, auto b) { return a.second > b.second; }),
          "the top list is in order");
  if (entry.entropy)
    require(*entry.entropy >= 0 && *entry.entropy <= std::log(vocab_size) + 1e-4,
            "entropy is within its bounds");
}

// Of element `i` of a step's lists.
inline void check_result(const Lists& lists, std::size_t i, const SamplingParams& params,
                         int vocab_size) {
  for (const int id : lists.sampled_token_ids[i])
    require(id >= 0 && id < vocab_size, "tokens are in the vocabulary");
  require(!lists.sampled_token_ids[i].empty() || lists.finish_reasons[i] != FinishReason::none,
          "a request gets a token or ends");
  require(
      lists.errors.contains(lists.req_ids[i]) == (lists.finish_reasons[i] == FinishReason::error),
      "an error has a message");
  for (const TokenLogprobs& entry : lists.logprobs[i].value_or(std::vector<TokenLogprobs>{})) {
    check_entry(entry, vocab_size);
    if (!entry.kept_token_ids || entry.kept_overflow || !params.trace_decode_token_ids.empty())
      continue;
    require(
        std::count(entry.kept_token_ids->begin(), entry.kept_token_ids->end(), entry.token_id) == 1,
        "a drawn token is in its kept set");
  }
  for (const auto& [id, entries] : lists.prompt_logprobs) {
    for (const auto& entry : entries) {
      if (entry) check_entry(*entry, vocab_size);
    }
  }
}

// Whether the call went through. Any other exception than a refusal ends the run.
template <class F>
bool accepted(F call) {
  try {
    call();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace samedraw::fuzz
