#include "sampling/cuda/host/self_check.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "sampling/cpu/kernels.h"
#include "sampling/jobs/columns.h"
#include "sampling/jobs/shard_job.h"
#include "sampling/row/draw.h"
#include "sampling/support/float_mode.h"
#include "sampling/support/refuse.h"

namespace samedraw::cuda {
namespace {

// Both are long enough that a flat row overflows a team's list. Most rows of the first are
// unaligned, and the second takes the aligned kernels, as real vocabularies do.
constexpr int kOddVocabSize = 5003;
constexpr int kAlignedVocabSize = 4112;
constexpr int kRequests = 9;
// The first so many also take drafts and watermarks, and are sampled from a shard.
constexpr int kCommonRequests = 4;
constexpr int kMostRows = 400;
constexpr int kColumns = 4;
constexpr int kMostTokens = 5;

// Gumbel-distributed logits in bf16, which gives a few high ones and many ties.
std::vector<std::uint16_t> make_logits(int vocab_size) {
  std::vector<std::uint16_t> logits;
  for (int row = 0; row < kRequests; ++row) {
    const Noise noise(row, 0);
    for (int id = 0; id < vocab_size; ++id) {
      const auto x = static_cast<float>(gumbel(noise.hash(id)));
      const float value = row == kRequests - 1 ? x * 0x1p-130F : x;  // denormals must survive
      logits.push_back(static_cast<std::uint16_t>(bits_as<std::uint32_t>(value) >> 16));
    }
    if (vocab_size == kOddVocabSize) logits[row * vocab_size + 7] = 0x7fc0;  // NaN
  }
  return logits;
}

// Between them these reach every pass, and every kind of floating-point operation.
std::array<Slot, kRequests> make_slots() {
  std::array<Slot, kRequests> slots{};
  for (int i = 0; i < kRequests; ++i) {
    Slot& slot = slots[i];
    slot.seed = 1000 + i;
    slot.most_tokens = slot.history.capacity = kMostTokens;
    slot.report = {.logprobs = true, .entropy = true, .top_n = kColumns - 1};
    slot.filters.temperature = slot.filters.top_p_decay = slot.filters.dynatemp_exponent = 1;
  }
  const auto filter = [&](int i, float temperature, std::initializer_list<Stage> stages,
                          double value_of_last) {
    Filters& filters = slots[i].filters;
    filters.temperature = temperature;
    filters.order[filters.count++] = Stage::temperature;
    for (const Stage stage : stages) filters.order[filters.count++] = stage;
    for (int n = 0; n < filters.count; ++n) filters.stages |= set_of(filters.order[n]);
    slots[i].stages = filters.stages;
    filters.values[static_cast<int>(filters.order[filters.count - 1]) - kFirstFilter] =
        value_of_last;
    slots[i].report.mode = LogprobsMode::processed_logprobs;
  };
  slots[1].filters.greedy = true;
  slots[1].stages = set_of(Stage::penalties);
  slots[1].penalties = {1.3F, 0.2F, 0.1F, 0, nullptr};
  filter(2, 0.7F, {Stage::top_k, Stage::top_p}, 0.9);
  slots[2].filters.top_k = 50;
  filter(3, 1, {Stage::top_p}, 0.8);
  slots[3].report.mode = LogprobsMode::raw_logprobs;
  filter(4, 20, {Stage::top_p}, 0.5);
  filter(5, 1.1F, {Stage::typical_p}, 0.6);
  filter(6, 0.9F, {Stage::top_n_sigma}, 3);
  filter(7, 1, {Stage::min_p}, 0.01);
  slots[7].filters.dynatemp_range = 0.4;
  slots[8].report.mode = LogprobsMode::raw_logits;
  return slots;
}

// Steps those requests, and scores their rows, on one backend.
class Trial {
 public:
  Trial(Backend& backend, int vocab_size)
      : backend_(backend), vocab_size_(vocab_size), logits_(place(make_logits(vocab_size))) {
    backend_.reserve({vocab_size, kRequests, true});
    const std::vector<std::uint32_t> prompt(std::size_t{kTileWords} * tiles_for(vocab_size),
                                            0x5a5a5a5a);
    slots_[1].penalties.prompt = place(prompt);
    std::array<SlotState, kRequests> states{};
    for (int i = 0; i < kRequests; ++i) {
      History& history = slots_[i].history;
      history.tokens = result<std::int32_t>(kMostTokens);
      history.counted_ids = result<std::int32_t>(kMostTokens);
      history.counts = result<std::int32_t>(kMostTokens);
      states[i].thinking_since = -1;
    }
    on_device_ = {place(slots_), place(states), vocab_size};
  }

  // A step of few rows has kernels of its own.
  void step() {
    for (const int count : {kRequests, kCommonRequests}) backend_.run(job_for(count, 0));
  }

  // So has a step of more rows than there are multiprocessors. All but the first few are idle.
  void step_with_rows(int rows) {
    StepJob job = job_for(rows, 0);
    job.logits.stride = 0;
    backend_.run(job);
  }

  // Under a grammar. The drafts are those of a step that commits nothing, so all are accepted.
  void step_with_drafts() {
    const std::vector<std::int32_t> words(words_for(vocab_size_), 0x3ff7fffb);
    StepJob drafting = job_for(kCommonRequests, 0);
    drafting.mode = StepMode::peek;
    drafting.logits.stride *= 2;
    drafting.grammar = {place(words), kRequests, std::ssize(words), 0};
    backend_.run(drafting);
    StepJob verifying = job_for(kCommonRequests, 1);
    verifying.grammar = drafting.grammar;
    verifying.drafts = {drafting.outcomes.token_ids, kCommonRequests, 1, 1};
    backend_.run(verifying);
  }

  // In a group of one rank, which receives the messages that it sends. All rows but the first few
  // are idle.
  void step_from_a_shard(int rows) {
    std::vector<ShardEntry> entries(rows);
    for (int i = 0; i < kCommonRequests; ++i) {
      entries[i].plan = shard_plan_for(slots_[i]);
      entries[i].first_at = entries[i].second_at = kMessageBytes * (i + 1);
    }
    const std::int64_t* starts = place(std::array<std::int64_t, 1>{});
    const auto messages = [&] {
      std::byte* bytes = place(Bytes(kMessageBytes * (kCommonRequests + 1)));
      return Messages{bytes, bytes, starts};
    };
    ShardJob job{};
    job.step = job_for(rows, 0, kCommonRequests);
    if (rows > kRequests) job.step.logits.stride = 0;
    job.entries = place(entries);
    job.ranks = 1;
    job.columns = vocab_size_;
    job.first = messages();
    job.second = messages();
    job.sends_second = true;
    job.tile_stride = divide_up(tiles_for(vocab_size_), kTileGroup) * kTileGroup;
    // Idle rows use neither of these.
    job.tile_max = place(std::vector<float>(std::size_t{kCommonRequests} * job.tile_stride));
    job.decisions = place(std::vector<Decision>(kCommonRequests));
    for (const ShardPhase phase : {ShardPhase::offer, ShardPhase::sum, ShardPhase::finish}) {
      job.phase = phase;
      job.step.mode = phase == ShardPhase::finish ? StepMode::commit : StepMode::edit;
      backend_.run(job);
    }
  }

  // Under each engine's watermark, after a step that gave the requests a context. Every graph of a
  // runner that has a watermark runs these kernels, even if no request is marked.
  void step_with_watermarks() {
    for (int i = 0; i < kCommonRequests; ++i) {
      Marking& marking = slots_[i].watermark;
      marking.keys.first = 7;
      marking.keys.scheme = i == 0 ? WatermarkScheme::vllm : WatermarkScheme::sglang;
      marking.max_probability = 1;
      marking.width = marking.first_marked = marking.first_searched = 1;
      marking.max_history = kUnbounded;
    }
    on_device_.slots = place(slots_);
    StepJob job = job_for(kCommonRequests, 0);
    job.marked = job.wide_marked = true;
    backend_.run(job);
  }

  void score() {
    ScoreJob job{};
    job.vocab_size = job.whole_vocab_size = vocab_size_;
    job.logits = {logits_, DType::bfloat16, kCommonRequests, vocab_size_};
    job.token_ids = place(std::array<std::int32_t, kCommonRequests>{0, 100, 2000, vocab_size_ - 1});
    job.temperatures = place(std::array<double, kCommonRequests>{1, 0.7, 1.3, 20});
    job.report = slots_[0].report;
    job.report.mode = LogprobsMode::processed_logprobs;
    job.table = table_for(kCommonRequests);
    backend_.run(job);
  }

  // Adds every word that the steps wrote.
  void append_results(std::vector<std::uint32_t>& words) const {
    words.resize(words.size() + used_);
    backend_.download(&words[words.size() - used_], results_, used_ * 4);
  }

 private:
  static constexpr std::size_t kResultWords = 8192;
  static constexpr std::int64_t kMessageBytes = 2048;  // for one row

  // A step of `count` entries, with so many drafts each. Those after the first `requests` are idle.
  StepJob job_for(int count, int drafts, int requests = kRequests) {
    const int rows = count * (drafts + 1);
    Bytes entries(count * sizeof(Entry) + rows * sizeof(std::int32_t));
    for (int i = 0; i < count; ++i) {
      const int first_row = i * (drafts + 1);
      const Entry entry =
          i < requests ? Entry{i, drafts, nullptr, -1, {.row = first_row}, plan_for(slots_[i])}
                       : Entry{-1, 0, nullptr, -1, {.row = first_row}, {}};
      std::memcpy(&entries[i * sizeof entry], &entry, sizeof entry);
      for (int row = first_row; row <= first_row + drafts; ++row)
        std::memcpy(&entries[count * sizeof entry + row * sizeof i], &i, sizeof i);
    }
    StepJob job{};
    job.slots = on_device_;
    job.entries = reinterpret_cast<const Entry*>(place(entries));
    job.num_entries = count;
    job.logits = {logits_, DType::bfloat16, rows, vocab_size_};
    job.outcomes.max_tokens = drafts + 1;
    for_each_column<Outcomes>(
        [&](auto column) { job.outcomes.*column.array = result<decltype(column.blank)>(rows); });
    job.table = table_for(rows);
    return job;
  }

  Table table_for(int rows) {
    Table table{};
    table.columns = kColumns;
    table.ids = result<std::int32_t>(rows * kColumns);
    table.values = result<float>(rows * kColumns);
    table.ranks = result<std::int32_t>(rows);
    table.entropy = result<float>(rows);
    return table;
  }

  template <class Array>
  typename Array::value_type* place(const Array& values) {
    const std::size_t bytes = std::span(values).size_bytes();
    std::byte* data = buffers_.emplace_back(backend_.allocate(bytes)).get();
    backend_.upload(data, values.data(), bytes);
    return reinterpret_cast<typename Array::value_type*>(data);
  }

  template <class T>
  T* result(int count) {
    static_assert(sizeof(T) == 4);
    used_ += count;
    SAMEDRAW_CHECK(used_ <= kResultWords, "the self-check's results fit their memory");
    return reinterpret_cast<T*>(results_ + used_ - count);
  }

  Backend& backend_;
  int vocab_size_;
  std::vector<Buffer> buffers_;
  const std::uint16_t* logits_;
  std::array<Slot, kRequests> slots_ = make_slots();
  Slots on_device_{};
  std::uint32_t* results_ = place(std::vector<std::uint32_t>(kResultWords));
  std::size_t used_ = 0;
};

std::vector<std::uint32_t> results_of(Backend& backend, int multiprocessors) {
  std::vector<std::uint32_t> words;
  Trial odd(backend, kOddVocabSize);
  odd.step();
  const int many_rows = std::min(multiprocessors + 1, kMostRows);
  if (many_rows > kRequests) odd.step_with_rows(many_rows);
  odd.append_results(words);
  Trial aligned(backend, kAlignedVocabSize);
  aligned.step_with_drafts();
  aligned.step_from_a_shard(kCommonRequests);
  if (many_rows > kCommonRequests) aligned.step_from_a_shard(many_rows);
  aligned.step_with_watermarks();
  aligned.score();
  aligned.append_results(words);
  return words;
}

}  // namespace

void check_against_cpu(Backend& backend, int multiprocessors) {
  const StandardFloatMode mode;
  const std::vector<std::uint32_t> expected = results_of(*make_cpu_backend(), multiprocessors);
  const std::vector<std::uint32_t> got = results_of(backend, multiprocessors);
  const auto [want, have] = std::mismatch(expected.begin(), expected.end(), got.begin());
  if (want == expected.end()) return;
  throw std::runtime_error(concat(
      "device '", backend.device().name(), "' failed samedraw's self-check: result ",
      want - expected.begin(), " is 0x", std::hex, *have, ", and the CPU's is 0x", *want,
      ". Build samedraw with no extra CUDA flags, such as --use_fast_math, or use device 'cpu'"));
}

}  // namespace samedraw::cuda
