// Seeded requests and awkward rows, which a sharded runner must sample as one runner does.
#pragma once

#include <gtest/gtest.h>

#include "runner/outputs/manifest.h"
#include "samedraw/dp/sharded_runner.h"
#include "tests/dp/ranks.h"
#include "tests/sampling/rows.h"

namespace samedraw::testing {

// Every cell, those that lists leave out included.
inline std::vector<std::uint32_t> cells_of(const Output& output) {
  std::vector<std::uint32_t> cells(output.manifest->bytes() / 4);
  output.backend->download(cells.data(), output.buffer.get(), 4 * cells.size());
  return cells;
}

// Every rank makes one with the same seed, and keeps a single runner of its own to compare with.
class RandomSteps {
 public:
  // Is told of the host memory that plays the part of tensors.
  using Lend = void (*)(const void* start, std::size_t bytes);

  RandomSteps(const GroupPtr& group, dp::Layout layout, bool lockstep, int seed,
              Lend lend = nullptr)
      : random_(seed),
        group_(*group),
        lend_(lend),
        vocab_size_(pick({6, 37, 300, 1031, 4096})),
        columns_(divide_up(vocab_size_, group->size()) + pick({0, 0, 3, vocab_size_ / 2})),
        one_(configure({}, seed)),
        sharded_(configure(group->backend()->device(), seed), group, layout, lockstep) {}

  void run(int requests, int steps) {
    for (int i = 0; i < requests; ++i) add(names_.emplace_back(std::to_string(i)));
    for (int step = 0; step < steps; ++step) {
      SCOPED_TRACE(concat("step ", step, " of ", vocab_size_, " tokens, ", columns_, " a rank"));
      check_step(step % 2 == 1);
      const std::string& leaving = names_[random_.below(requests)];
      both([&](auto& runner) { runner.remove_request(leaving); });
      add(leaving);
    }
    for (const std::string& id : names_)
      EXPECT_EQ(sharded_.output_token_ids(id), one_.output_token_ids(id));
  }

 private:
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[random_.below(static_cast<int>(values.size()))];
  }
  bool one_in(int n) { return random_.below(n) == 0; }
  // Half are from a few, which lie in different shards, so that histories repeat and masks collide.
  int token() {
    return one_in(2) ? random_.below(vocab_size_) : random_.below(4) * (vocab_size_ - 1) / 3;
  }
  TokenIds tokens(int count) {
    TokenIds ids(count);
    for (int& id : ids) id = token();
    return ids;
  }

  template <class F>
  void both(F call) {
    call(one_);
    call(sharded_);
  }

  [[nodiscard]] RunnerConfig configure(Device device, int seed) const {
    RunnerConfig config{.vocab_size = vocab_size_,
                        .max_num_reqs = 32,
                        .device = device,
                        .eos_token_ids = {vocab_size_ - 1},
                        .seed = seed,
                        .think_start_ids = {0},
                        .think_end_ids = {vocab_size_ - 2, 1},
                        .on_nan = seed % 4 == 3 ? OnNan::fail : OnNan::mask};
    if (seed % 5 == 0) {
      config.watermark = Watermark{
          .key = 7, .scheme = static_cast<WatermarkScheme>(seed / 5 % 2), .context_width = 1};
      if (seed % 20 == 10) config.watermark->alpha = 0.3;
    }
    return config;
  }

  void choose_filters(SamplingParams& params) {
    params.temperature = pick({0.0, 0.05, 0.7, 1.0, 1.0, 5.0});
    params.top_k = pick({0, 0, 0, 0, 1, 3, 50, 64, 65, 200});
    params.keep_ties = one_in(6);
    if (one_in(2)) params.top_p = pick({0.1, 0.5, 0.9, 0.999});
    if (one_in(4)) params.min_p = pick({0.001, 0.2, 1.0});
    if (one_in(10)) params.top_p_decay = 0.8;
    if (one_in(4))
      params.filter_order = one_in(2) ? filter_preset("llama.cpp") : FilterOrder{Stage::top_p};
    const int odds = params.top_k > 0 && params.top_k <= 64 ? 6 : 60;
    if (one_in(odds)) params.typical_p = 0.6;
    if (one_in(odds)) params.top_n_sigma = 1;
    if (one_in(odds)) params.top_h = 0.6;
    if (one_in(odds)) params.eta_cutoff = 0.05;
    if (one_in(odds)) params.p_less = true;
    if (one_in(odds)) params.xtc_probability = 0.7;
    if (one_in(odds)) params.dynatemp_range = 0.5;
    if (one_in(30)) params.thinking_params = {.temperature = 2, .top_k = 4};
  }

  void choose_edits(SamplingParams& params) {
    if (one_in(4)) params.logit_bias = {{token(), 6.0}, {token(), -2.0}};
    if (one_in(8)) params.begin_suppress_tokens = tokens(3);
    if (one_in(8)) params.exponential_decay_length_penalty = {1, 2};
    if (one_in(8)) {
      params.max_tokens = 4;
      params.forced_eos_token_id = token();
    }
    if (one_in(12)) params.repetition_detection = {1, 2, 2, true};
    if (one_in(4)) params.repetition_penalty = 1.5;
    if (one_in(6)) params.frequency_penalty = -1;
    if (one_in(8)) params.penalty_last_n = 3;
    if (one_in(6)) params.dry_multiplier = 2;
    params.dry_allowed_length = random_.below(3);
    if (one_in(8)) params.allowed_token_ids = tokens(1 + random_.below(4));
    if (one_in(6)) params.bad_words_token_ids = {tokens(1), tokens(2)};
    if (one_in(6)) params.no_repeat_ngram_size = 1 + random_.below(2);
    if (one_in(10)) params.thinking_token_budget = 2;
    if (one_in(3)) params.min_tokens = 3;
    if (one_in(3)) params.stop_token_ids = tokens(2);
    if (one_in(8)) params.trace_decode_token_ids = tokens(2);
    if (one_in(30))
      params.logits_processors = {[](auto, auto output, std::span<float> row) {
        if (output.size() == 2) throw std::runtime_error("a processor's own message");
        row[0] += 1;
      }};
  }

  void add(const std::string& id) {
    SamplingParams params;
    choose_filters(params);
    if (!one_in(3)) choose_edits(params);
    if (!one_in(4)) params.logprobs = pick({0, 1, 5, 5, 20, 20, 50, 1030, -1});
    if (one_in(4)) params.logprob_token_ids = {0, vocab_size_ / 2, vocab_size_ - 1};
    if (one_in(2)) params.logprobs_mode = static_cast<LogprobsMode>(random_.below(5));
    params.return_entropy = one_in(3);
    params.return_sampling_mask = one_in(10);
    const TokenIds prompt = tokens(pick({0, 5, 60}));
    both([&](auto& runner) { runner.add_request(id, prompt, params); });
  }

  void add_row(std::vector<float>& rows) {
    const int kind = random_.below(10);
    const int blank = one_in(4) ? random_.below(divide_up(vocab_size_, columns_)) : -1;
    for (int id = 0; id < vocab_size_; ++id) {
      const auto u = static_cast<float>(random_.unit());
      const float peaked = -2 * std::log(u);
      const std::array kinds = {peaked,
                                peaked,
                                peaked,
                                u,
                                std::floor(3 * u),
                                0.0F,
                                3e4F + peaked,
                                u < 0.8F ? NAN : peaked,
                                u < 3.0F / static_cast<float>(vocab_size_) ? kInfinity : peaked,
                                u < 2.0F / static_cast<float>(vocab_size_) ? u : -kInfinity};
      rows.push_back(id / columns_ == blank ? -kInfinity : kinds[kind]);
    }
  }

  void add_mask(TokenIds& masks) {
    const int kind = random_.below(4);
    const std::size_t first = masks.size();
    for (int w = 0; w < words_for(vocab_size_); ++w)
      masks.push_back(kind == 0 ? 0 : kind == 1 ? static_cast<int>(random_.bits()) : -1);
    for (const int id : tokens(kind == 0 ? 3 : 0))
      masks[first + id / 32] |= static_cast<int>(bit_of(id));
  }

  template <class T>
  const T* lent(const std::vector<T>& values) {
    if (lend_ != nullptr) lend_(values.data(), values.size() * sizeof(T));
    return values.data();
  }

  // Columns from `first` on of some rows, in bf16 or fp32. Padding is +inf, which would win any
  // draw.
  dp::RankLogits cut(const std::vector<float>& rows, const std::vector<int>& numbers, int first,
                     int columns, DType dtype) {
    std::vector<std::uint16_t>& halves = memory_.emplace_back();
    for (const std::size_t row : numbers) {
      for (int id = first; id < first + columns; ++id) {
        const auto bits =
            bits_as<std::uint32_t>(id < vocab_size_ ? rows[row * vocab_size_ + id] : kInfinity);
        if (dtype == DType::float32) halves.push_back(bits & 0xffff);
        halves.push_back(bits >> 16);
      }
    }
    return {{lent(halves), dtype, std::ssize(numbers), columns}, columns};
  }

  void check_step(bool in_halves) {
    std::vector<ReqId> ids(names_.begin(), names_.end());
    ids.insert(ids.begin() + random_.below(static_cast<int>(ids.size())), ReqId());
    const bool by_rows = sharded_.layout() == dp::Layout::rows;
    PrepareOptions prepare;
    std::vector<float> rows;
    std::vector<int> all;
    std::vector<int> own;
    TokenIds masks;
    TokenIds own_masks;
    for (const ReqId& id : ids) {
      prepare.num_drafts.push_back(id && one_in(3) ? 1 + random_.below(2) : 0);
      for (int row = 0; row <= prepare.num_drafts.back(); ++row) {
        add_row(rows);
        add_mask(masks);
        all.push_back(static_cast<int>(all.size()));
        if (by_rows && (!id || sharded_.owner(*id) != group_.rank())) continue;
        own.push_back(all.back());
        own_masks.insert(own_masks.end(), masks.end() - words_for(vocab_size_), masks.end());
      }
    }
    const DType dtype = pick({DType::float32, DType::bfloat16});
    const Logits whole = cut(rows, all, 0, vocab_size_, dtype);
    const dp::RankLogits part = sharded_.layout() == dp::Layout::vocab
                                    ? cut(rows, all, group_.rank() * columns_, columns_, dtype)
                                    : cut(rows, own, 0, vocab_size_, dtype);
    const int words = words_for(vocab_size_);
    TokenIds drafts(2 * ids.size());
    RunOptions run{.draft_token_ids = {lent(drafts), std::ssize(ids), 2, 2}, .commit = false};
    const bool masked = one_in(3);
    if (masked) run.grammar_bitmask = {masks.data(), whole.rows, words, words};
    // Looking ahead twice gives drafts that are accepted. Some are then spoiled.
    for (int depth = 0; depth < 2; ++depth) {
      const Output ahead = one_.step(ids, whole, run, prepare);
      const Outcomes outcomes = ahead.outcomes();
      for (std::size_t i = 0; i < ids.size() && depth < outcomes.max_tokens; ++i)
        drafts[2 * i + depth] =
            one_in(6) ? pick({-1, token()}) : outcomes.token_ids[i * outcomes.max_tokens + depth];
    }
    run.commit = !one_in(5);
    const auto step = [&](auto& runner, const auto& logits) {
      return in_halves ? runner.run(runner.prepare(ids, prepare), logits, run)
                       : runner.step(ids, logits, run, prepare);
    };
    const Output expected = step(one_, whole);
    if (masked) run.grammar_bitmask = {lent(own_masks), part.rows, words, words};
    const Output output = step(sharded_, part);
    expect_same(output.tolists(), expected.tolists());
    EXPECT_TRUE(cells_of(output) == cells_of(expected));
    memory_.clear();
  }

  static void expect_same(const Lists& lists, const Lists& expected) {
    EXPECT_EQ(lists.errors, expected.errors);
    EXPECT_EQ(lists.sampled_token_ids, expected.sampled_token_ids);
    for (std::size_t i = 0; i < expected.logprobs.size(); ++i)
      EXPECT_TRUE(lists.logprobs.at(i) == expected.logprobs[i]) << "request " << i;
  }

  Random random_;
  dp::Group& group_;
  Lend lend_;
  int vocab_size_;
  int columns_;
  Runner one_;
  dp::ShardedRunner sharded_;
  std::deque<std::string> names_;
  std::deque<std::vector<std::uint16_t>> memory_;
};

}  // namespace samedraw::testing
