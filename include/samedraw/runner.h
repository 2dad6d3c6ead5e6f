// Samples for requests over time.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "samedraw/config.h"
#include "samedraw/logits.h"
#include "samedraw/output.h"

namespace samedraw {

// Empty for an idle row.
using ReqId = std::optional<std::string_view>;

struct PrepareOptions {
  // For drafts, give one of these two, with an element for each entry of `req_ids`: the drafts
  // themselves, or how many of them `RunOptions::draft_token_ids` will have on the device. A
  // request with d drafts has d + 1 rows of logits.
  std::vector<TokenIds> draft_token_ids = {};
  std::vector<int> num_drafts = {};
  // The top n that the logprobs tensors have room for. By default, the widest that is asked for.
  std::optional<int> logprobs_width = {};
  // For replaying a graph: the output of the captured `run`. It must have room for this batch's
  // results, and afterwards describes this batch.
  Output* out = nullptr;
  // Stores a top n above `TableShape::kWidestTopN` in the flat arrays, so that it does not widen
  // the other rows. `step` always does that. Such a batch cannot be captured. With `out` or
  // `logprobs_width`, every top n is in the table.
  bool flat_top_n = false;
};

// A step's rows after the edits, end to end in fp32 on the runner's device. Masked tokens are -inf.
// A row that cannot give a token, such as an idle one, is 0.
struct EditedRows {
  Buffer buffer;
  std::int64_t rows = 0;
  int vocab_size = 0;

  [[nodiscard]] float* data() const { return reinterpret_cast<float*>(buffer.get()); }
};

// Changes the rows in place, before the filters. On a GPU it queues its work on the runner's
// stream. What it throws passes through the step, which then changes no request.
using BatchProcessor = std::function<void(const EditedRows&)>;

struct RunOptions {
  // A row per row of logits, lowest bit first; 1 allows a token.
  IntMatrix grammar_bitmask = {};
  // Goes with `num_drafts`, and has a row per entry of `req_ids`. A draft outside the vocabulary is
  // rejected.
  IntMatrix draft_token_ids = {};
  bool commit = true;
  // An earlier output to overwrite. Its memory is reused if it has the right size.
  Output* out = nullptr;
  // Called once, after the requests' own logits processors. Such a run cannot be captured.
  BatchProcessor batch_processor = {};
};

struct ProposeOptions {
  // The drafts so far, a row per entry of `req_ids`. A row ends at its first id outside the
  // vocabulary.
  IntMatrix draft_token_ids = {};
  // As in `RunOptions`.
  IntMatrix grammar_bitmask = {};
  BatchProcessor batch_processor = {};
};

// A checked step, which only the runner that prepared it can run.
struct Batch;

// What one stage leaves of a row: x / T, and -inf for the tokens that are out.
struct TracedStage {
  Stage stage;
  std::vector<float> logits;
};

// A bad call throws std::invalid_argument before any state changes. Calls from several threads
// take turns. On a GPU no call waits for the device unless it says so.
class Runner {
 public:
  explicit Runner(RunnerConfig config);
  Runner(Runner&&) noexcept;
  Runner& operator=(Runner&&) noexcept;
  ~Runner();

  // Adding a request again with its output and its seed resumes it exactly. `position` is that of
  // its next draw, for a caller that does not pass the whole history.
  void add_request(std::string_view req_id, std::span<const std::int32_t> prompt_token_ids,
                   const SamplingParams& params,
                   std::span<const std::int32_t> output_token_ids = {},
                   std::optional<std::uint32_t> position = {});
  void remove_request(std::string_view req_id);
  // From its next step on the request gives no token, and ends with `FinishReason::error` and this
  // message, whether or not it had finished. `truncate` undoes that, as it does any ending.
  void fail_request(std::string_view req_id, std::string_view message);

  // `prepare`, then `run`.
  Output step(const std::vector<ReqId>& req_ids, const Logits& logits, const RunOptions& run = {},
              const PrepareOptions& prepare = {});
  // Checks a step, makes room for its tokens and uploads it to fixed buffers.
  std::shared_ptr<const Batch> prepare(const std::vector<ReqId>& req_ids,
                                       const PrepareOptions& options = {});
  // For the batch that was prepared last this only launches, so a graph can capture it. Any other
  // batch is uploaded again first. Logits processors make it wait for the device.
  Output run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
             const RunOptions& options = {});

  // Draws each request's next draft from a drafter's row of logits. It uses the request's
  // parameters, counts the earlier drafts as output, and takes the noise that will verify that
  // position. The output has no logprobs, and no request changes.
  Output propose(const std::vector<ReqId>& req_ids, const Logits& draft_logits,
                 const ProposeOptions& options = {});
  // `propose` in two halves, so that a graph can capture the second. Prepare once after each step.
  // That serves all replays until the next step, each with up to `max_drafts` earlier drafts. A
  // graph of n rows takes the first n entries of a batch, which may have up to `max_num_reqs`.
  std::shared_ptr<const Batch> prepare_proposal(const std::vector<ReqId>& req_ids, int max_drafts);
  Output propose(const std::shared_ptr<const Batch>& batch, const Logits& draft_logits,
                 const ProposeOptions& options = {});

  // Commits tokens that were chosen elsewhere: the first counts[i] of row i, or all without
  // `counts`. Both are on the device. Tokens after one that ends the request are dropped.
  void append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
              const std::int32_t* counts = nullptr);
  // Leaves the request as if it were added with its first `output_len` output tokens.
  void truncate(std::string_view req_id, int output_len);

  // These throw what `run` and `append` would, so that ranks can agree before any of them acts.
  void check_run(const std::shared_ptr<const Batch>& batch, const Logits& logits,
                 const RunOptions& options) const;
  void check_append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
                    const std::int32_t* counts) const;

  // Takes the logits at prompt positions `start` onward, for `prompt_logprobs`.
  void score_prompt(std::string_view req_id, const Logits& logits, int start);

  // Runs one row through the stages that apply and changes nothing. Waits for the device.
  std::vector<TracedStage> trace(std::string_view req_id, const Logits& logits,
                                 const IntMatrix& grammar_bitmask = {});
  // Waits for the device.
  [[nodiscard]] TokenIds output_token_ids(std::string_view req_id) const;

  // Takes now all the scratch memory that any request could need, and keeps it. Without this
  // call, a GPU's scratch memory grows and shrinks with what the steps need.
  void reserve();

  // The cudaStream_t that later calls use.
  void set_stream(void* stream);
  // `set_stream` for threads with streams of their own. Other threads wait in this call until the
  // returned lock is dropped.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> hold_stream(void* stream);

  // The seed of a request's noise. Given as its `seed`, it repeats the request's draws.
  [[nodiscard]] std::uint64_t seed_of(std::string_view req_id) const;
  [[nodiscard]] const RunnerConfig& config() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool contains(std::string_view req_id) const;
  // The slot tables, and the requests' parameters and histories.
  [[nodiscard]] std::size_t memory_bytes() const;
  // The scratch memory, most of which is per thread or thread block.
  [[nodiscard]] std::size_t scratch_bytes() const;

 private:
  friend class LockedRunner;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace samedraw
