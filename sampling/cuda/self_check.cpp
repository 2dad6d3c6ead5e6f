#include "sampling/cuda/self_check.h"

#include <algorithm>
#include <stdexcept>

#include "sampling/jobs/columns.h"
#include "sampling/row/draw.h"
#include "sampling/support/float_mode.h"
#include "sampling/support/refuse.h"

namespace samedraw::cuda {
namespace {

// Odd, so that most rows are unaligned, and long enough that a flat row overflows a team's list.
constexpr int kVocabSize = 5003;
constexpr int kRows = 8;
constexpr int kColumns = 4;
constexpr int kSteps = 3;

// Gumbel-distributed logits in bf16, which gives a few high ones and many ties.
std::vector<std::uint16_t> make_logits() {
  std::vector<std::uint16_t> logits;
  for (int row = 0; row < kRows; ++row) {
    const Noise noise(row, 0);
    for (int id = 0; id < kVocabSize; ++id) {
      const auto x = static_cast<float>(gumbel(noise.hash(id)));
      const float value = row == kRows - 1 ? x * 0x1p-130F : x;  // denormals must survive
      logits.push_back(static_cast<std::uint16_t>(bits_as<std::uint32_t>(value) >> 16));
    }
    logits[row * kVocabSize + 7] = 0x7fc0;  // NaN
  }
  return logits;
}

// Between them these reach every pass, and every kind of floating-point operation.
std::array<Slot, kRows> make_slots() {
  std::array<Slot, kRows> slots{};
  for (int i = 0; i < kRows; ++i) {
    Slot& slot = slots[i];
    slot.seed = 1000 + i;
    slot.most_tokens = slot.history.capacity = kSteps;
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
  slots[1].penalties = {1.3F, 0.2F, 0.1F, 0};
  filter(2, 0.7F, {Stage::top_k, Stage::top_p}, 0.9);
  slots[2].filters.top_k = 50;
  filter(3, 20, {Stage::top_p}, 0.5);
  filter(4, 1.1F, {Stage::typical_p}, 0.6);
  filter(5, 0.9F, {Stage::top_n_sigma}, 3);
  filter(6, 1, {Stage::min_p}, 0.01);
  slots[6].filters.dynatemp_range = 0.4;
  slots[7].report.mode = LogprobsMode::raw_logits;
  return slots;
}

class Trial {
 public:
  explicit Trial(Backend& backend) : backend_(backend) {}

  // Every word that the steps wrote.
  std::vector<std::uint32_t> run() {
    backend_.reserve({kVocabSize, kRows, true});
    std::array<Slot, kRows> slots = make_slots();
    std::array<Entry, kRows> entries{};
    std::array<SlotState, kRows> states{};
    for (int i = 0; i < kRows; ++i) {
      History& history = slots[i].history;
      history.tokens = result<std::int32_t>(kSteps);
      history.counted_ids = result<std::int32_t>(kSteps);
      history.counts = result<std::int32_t>(kSteps);
      entries[i] = {i, 0, nullptr, -1, {.row = i}, plan_for(slots[i])};
      states[i].thinking_since = -1;
    }
    StepJob job{};
    job.slots = {place(slots), place(states), kVocabSize};
    job.entries = place(entries);
    job.num_entries = kRows;
    job.logits = {place(make_logits()), DType::bfloat16, kRows, kVocabSize};
    for (int step = 0; step < kSteps; ++step) {
      job.outcomes.max_tokens = 1;
      for_each_column<Outcomes>(
          [&](auto column) { job.outcomes.*column.array = result<decltype(column.blank)>(); });
      job.table.columns = kColumns;
      job.table.ids = result<std::int32_t>(kRows * kColumns);
      job.table.values = result<float>(kRows * kColumns);
      job.table.ranks = result<std::int32_t>();
      job.table.entropy = result<float>();
      backend_.run(job);
    }
    std::vector<std::uint32_t> words(used_);
    backend_.download(words.data(), results_, used_ * 4);
    return words;
  }

 private:
  static constexpr std::size_t kResultWords = 1024;

  template <class Array>
  typename Array::value_type* place(const Array& values) {
    const std::size_t bytes = std::span(values).size_bytes();
    std::byte* data = buffers_.emplace_back(backend_.allocate(bytes)).get();
    backend_.upload(data, values.data(), bytes);
    return reinterpret_cast<typename Array::value_type*>(data);
  }

  template <class T>
  T* result(int count = kRows) {
    static_assert(sizeof(T) == 4);
    used_ += count;
    return reinterpret_cast<T*>(results_ + used_ - count);
  }

  Backend& backend_;
  std::vector<Buffer> buffers_;
  std::uint32_t* results_ = place(std::array<std::uint32_t, kResultWords>{});
  std::size_t used_ = 0;
};

}  // namespace

void check_against_cpu(Backend& backend) {
  const StandardFloatMode mode;
  const std::vector<std::uint32_t> expected = Trial(*make_cpu_backend()).run();
  const std::vector<std::uint32_t> got = Trial(backend).run();
  const auto [want, have] = std::mismatch(expected.begin(), expected.end(), got.begin());
  if (want == expected.end()) return;
  throw std::runtime_error(concat(
      "device '", backend.device().name(), "' failed samedraw's self-check: result ",
      want - expected.begin(), " is 0x", std::hex, *have, ", and the CPU's is 0x", *want,
      ". Build samedraw with no extra CUDA flags, such as --use_fast_math, or use device 'cpu'"));
}

}  // namespace samedraw::cuda
