// What a runner is made with.
#pragma once

#include <optional>
#include <string_view>

#include "samedraw/device.h"
#include "samedraw/limits.h"
#include "samedraw/params.h"
#include "samedraw/watermark.h"

namespace samedraw {

// What a NaN among a row's logits does.
enum class OnNan : std::uint8_t {
  fail,  // the row's request ends with an error, and a score is NaN
  mask,  // that token is left out
};

// "fail" or "mask".
OnNan parse_on_nan(std::string_view name);

struct RunnerConfig {
  int vocab_size = 0;
  int max_num_reqs = 256;
  Device device = {};
  TokenIds eos_token_ids = {};
  // If this is set, a request with no seed of its own gets `seed_for_request`. If not, such a
  // request gets a new seed each time that it is added.
  std::optional<std::uint64_t> seed = {};
  // False leaves stopping to the engine: only an error ends a request.
  bool stop = true;
  int max_model_len = 1 << 20;
  // The markers around a model's thinking, which the thinking controls need.
  TokenIds think_start_ids = {};
  TokenIds think_end_ids = {};
  // A longer phrase to force in place of the end marker. It must end with that marker.
  TokenIds think_closing_ids = {};
  // For the CPU. By default everything runs on the calling thread.
  ThreadPool threads = {};
  // Supplies the device memory of outputs. By default the backend does.
  Allocator allocate_output = {};
  // For a GPU: the cudaStream_t to work on, until `set_stream` names another.
  void* stream = nullptr;
  // Supplies a GPU's scratch memory. By default the backend does.
  Allocator allocate_scratch = {};
  // The bytes that one request may hold: its parameters, its history, its prompt's scores and one
  // row of results. `add_request` refuses more, and a history that grows past it fails.
  std::size_t memory_limit = kDefaultMemoryLimit;
  // Applies to every request that is not greedy, unless its `watermark` is false.
  std::optional<Watermark> watermark = {};
  OnNan on_nan = OnNan::fail;

  void validate() const;
};

// mix(mix(runner_seed) ^ fnv1a_64(req_id)), where mix is one step of SplitMix64.
std::uint64_t seed_for_request(std::uint64_t runner_seed, std::string_view req_id);

}  // namespace samedraw
