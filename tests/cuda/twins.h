// A runner on the harness's device and one on the CPU, given the same calls.
#pragma once

#include <cmath>
#include <random>

#include "fixture.h"
#include "runner/outputs/manifest.h"
#include "samedraw/runner.h"
#include "sampling/row/row.h"

namespace samedraw::cuda {

inline constexpr Device kGpu{Device::Kind::cuda, 0};

// bf16 rows, which are in turn like a model's, flat, full of ties, and mostly masked or NaN.
class TestLogits {
 public:
  TestLogits(int rows, int vocab_size, std::uint64_t seed) : rows_(rows), vocab_size_(vocab_size) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<float> uniform(0, 1);
    for (int row = 0; row < rows; ++row) {
      for (int id = 0; id < vocab_size; ++id) {
        const float u = uniform(random);
        const float zipf = 20 - 1.5F * std::log(1 + u * static_cast<float>(vocab_size));
        const std::array shapes = {id < 6 ? 18 + u : zipf, u, std::floor(3 * u),
                                   u < 0.9F ? NAN : zipf};
        bits_.push_back(
            static_cast<std::uint16_t>(bits_as<std::uint32_t>(shapes[(row + seed) % 4]) >> 16));
      }
    }
    harness::lend(bits_.data(), bits_.size() * sizeof bits_[0]);
  }

  [[nodiscard]] Logits view() const { return {bits_.data(), DType::bfloat16, rows_, vocab_size_}; }

 private:
  int rows_;
  int vocab_size_;
  std::vector<std::uint16_t> bits_;
};

inline std::vector<std::uint32_t> words_of(Backend& backend, const Buffer& buffer,
                                           std::size_t bytes) {
  std::vector<std::uint32_t> words(bytes / 4);
  backend.download(words.data(), buffer.get(), bytes);
  return words;
}

// Every cell, those that lists leave out included.
inline void expect_same_bits(const Output& cpu, const Output& gpu) {
  EXPECT_EQ(words_of(*cpu.backend, cpu.buffer, cpu.manifest->bytes()),
            words_of(*gpu.backend, gpu.buffer, gpu.manifest->bytes()));
  EXPECT_TRUE(cpu.tolists() == gpu.tolists());
}

struct Twins {
  explicit Twins(int vocab_size, const std::optional<Watermark>& watermark = {})
      : vocab_size(vocab_size),
        cpu(configure(vocab_size, {}, watermark)),
        gpu(configure(vocab_size, kGpu, watermark)) {}

  static RunnerConfig configure(int vocab_size, Device device,
                                const std::optional<Watermark>& watermark = {}) {
    return {.vocab_size = vocab_size,
            .device = device,
            .eos_token_ids = {5},
            .seed = 1,
            .think_start_ids = {4},
            .think_end_ids = {5, 0},
            .watermark = watermark,
            .on_nan = OnNan::mask};
  }

  template <class F>
  void both(F call) {
    call(cpu);
    call(gpu);
  }

  void add(std::string_view id, SamplingParams params,
           const TokenIds& prompt = {4, 1, 2, 3, 1, 2, 0, 1, 2}) {
    params.ignore_eos = true;
    both([&](Runner& runner) { runner.add_request(id, prompt, params); });
  }

  Lists step(const std::vector<ReqId>& ids, const Logits& logits, const RunOptions& run = {},
             const PrepareOptions& prepare = {}) {
    harness::lend(logits.data,
                  ((logits.rows - 1) * logits.stride + vocab_size) * size_of(logits.dtype));
    for (const IntMatrix& matrix : {run.grammar_bitmask, run.draft_token_ids}) {
      harness::lend(matrix.data, ((matrix.rows - 1) * matrix.stride + matrix.columns) * 4);
    }
    const Output expected = cpu.step(ids, logits, run, prepare);
    expect_same_bits(expected, gpu.step(ids, logits, run, prepare));
    return expected.tolists();
  }

  int vocab_size;
  Runner cpu;
  Runner gpu;
};

}  // namespace samedraw::cuda
