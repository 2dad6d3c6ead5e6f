// Ranks as threads of one process, and requests for them to sample.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "dp/group/round.h"
#include "samedraw/dp/group.h"
#include "samedraw/runner.h"
#include "sampling/device/backend.h"

namespace samedraw::testing {

// A queue for each pair of ranks. Sizes that do not match are an error, as with a real transport.
class Mesh {
 public:
  explicit Mesh(int size) : size_(size), queues_(size * size), gone_(size) {}

  std::shared_ptr<dp::Collective> collective(int rank) {
    return std::make_shared<dp::CallbackCollective>(
        rank, size_, [this, rank](const dp::Transfer& transfer) { all_to_all(rank, transfer); });
  }

  void leave(int rank) {
    const std::scoped_lock lock(mutex_);
    gone_[rank] = true;
    changed_.notify_all();
  }

 private:
  void all_to_all(int rank, const dp::Transfer& transfer) {
    std::unique_lock lock(mutex_);
    for (int to = 0; to < size_; ++to) {
      queues_[rank * size_ + to].emplace_back(transfer.sends[to].begin(), transfer.sends[to].end());
    }
    changed_.notify_all();
    std::byte* next = transfer.received;
    for (int from = 0; from < size_; ++from) {
      std::deque<Bytes>& queue = queues_[from * size_ + rank];
      changed_.wait(lock, [&] { return !queue.empty() || gone_[from]; });
      if (queue.empty()) throw std::runtime_error(concat("rank ", from, " is gone"));
      if (queue.front().size() != transfer.received_bytes[from]) {
        throw std::runtime_error("the sizes of a transfer do not match");
      }
      next = std::copy(queue.front().begin(), queue.front().end(), next);
      queue.pop_front();
    }
  }

  int size_;
  std::vector<std::deque<Bytes>> queues_;
  std::vector<bool> gone_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

using GroupPtr = std::shared_ptr<dp::Group>;

// Runs `work` on each rank, with a group that `adjust` may set up. Returns each rank's error, or
// "".
inline std::vector<std::string> on_ranks(
    int size, const std::function<void(const GroupPtr&)>& work,
    const std::function<void(int rank, dp::GroupOptions&)>& adjust = {}) {
  Mesh mesh(size);
  std::vector<std::string> errors(size);
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        dp::GroupOptions options{mesh.collective(rank)};
        if (adjust) adjust(rank, options);
        work(std::make_shared<dp::Group>(std::move(options)));
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
      mesh.leave(rank);
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

inline constexpr int kVocabSize = 37;

// Rows that depend only on their numbers.
class Rows {
 public:
  explicit Rows(const std::vector<int>& numbers) {
    for (const int number : numbers) {
      std::mt19937 random(number);
      for (int id = 0; id < kVocabSize; ++id)
        values_.push_back(static_cast<float>(random() % 64) / 8);
    }
  }

  [[nodiscard]] Logits logits() const {
    return {values_.data(), DType::float32, std::ssize(values_) / kVocabSize, kVocabSize};
  }

 private:
  std::vector<float> values_;
};

inline std::string id_of_request(int number) { return concat("request ", number); }

// Each bit of `number` asks for another kind of result.
inline SamplingParams params_of_request(int number) {
  SamplingParams params;
  params.top_k = 2 + number % 5;
  if ((number & 1) != 0) params.logprobs = number % 6 - 2;
  if ((number & 2) != 0) params.return_sampling_mask = true;
  if ((number & 4) != 0) params.logprob_token_ids = {3, number % kVocabSize};
  if ((number & 8) != 0) params.return_entropy = true;
  params.max_kept_tokens = number % 3 == 0 ? 3 : 4096;
  if (number % 3 == 1) params.prompt_logprobs = 2;
  return params;
}

// Steps the requests with these numbers once, on a new runner. -1 is an idle row, and every fifth
// request has a draft.
inline Output sample_requests(const std::vector<int>& numbers) {
  Runner runner({.vocab_size = kVocabSize, .seed = 1});
  std::vector<std::optional<std::string>> ids;
  std::vector<int> rows;
  PrepareOptions options;
  for (const int number : numbers) {
    ids.push_back(number < 0 ? std::nullopt : std::optional(id_of_request(number)));
    rows.push_back(number);
    options.draft_token_ids.emplace_back();
    if (number < 0) continue;
    SamplingParams params = params_of_request(number);
    if (number % 5 == 0) {
      params.trace_decode_token_ids = options.draft_token_ids.back() = {7};
      rows.push_back(1000 + number);
    }
    runner.add_request(*ids.back(), TokenIds{1, 2, 3, 4}, params);
    if (params.prompt_logprobs) runner.score_prompt(*ids.back(), Rows({8, 9}).logits(), 1);
  }
  return runner.step({ids.begin(), ids.end()}, Rows(rows).logits(), {}, options);
}

}  // namespace samedraw::testing
