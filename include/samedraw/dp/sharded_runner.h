// A runner whose requests are shared out among the ranks of a group.
#pragma once

#include <array>

#include "samedraw/dp/group.h"
#include "samedraw/runner.h"

namespace samedraw::dp {

// What one rank's logits are.
enum class Layout : std::uint8_t {
  rows,        // its own requests' rows, in the order given
  replicated,  // all rows
  vocab,       // all rows, but only its equal slice of the padded columns
};

inline constexpr std::array<std::string_view, 3> kLayoutNames = {"rows", "replicated", "vocab"};

Layout parse_layout(std::string_view name);

// Only `Layout::vocab` needs `columns`: rank r has those from r * columns onward.
struct RankLogits : Logits {
  std::int64_t columns = 0;
};

// A checked step, which only the runner that prepared it can run.
class ShardedBatch;

// The calls are those of `Runner`. Every rank makes the same ones with the same request ids, one
// thread at a time, and gets the whole result. If a call is bad on any rank, or the ranks disagree,
// all of them throw before any request changes. The const calls involve no other rank.
class ShardedRunner {
 public:
  // All ranks use rank 0's seed. If rank 0 has none, a seed on another rank is refused. The stream
  // is the group's, and `max_num_reqs` counts the requests of all ranks.
  //
  // With `lockstep` the ranks do not compare their calls beforehand: only steps, `score_prompt` and
  // `trace` communicate, and a bad call throws on its own rank. A step's messages carry a digest of
  // the calls. If the digests differ the step throws, or on a GPU fails all of its requests.
  ShardedRunner(RunnerConfig config, std::shared_ptr<Group> group, Layout layout,
                bool lockstep = false);
  ShardedRunner(ShardedRunner&&) noexcept;
  ShardedRunner& operator=(ShardedRunner&&) noexcept;
  ~ShardedRunner();

  // Every rank keeps the request. Its owner is the rank that owns the fewest now, and never
  // changes.
  void add_request(std::string_view req_id, std::span<const std::int32_t> prompt_token_ids,
                   const SamplingParams& params,
                   std::span<const std::int32_t> output_token_ids = {},
                   std::optional<std::uint32_t> position = {});
  void remove_request(std::string_view req_id);
  // The message is the one that the request's owner gives, or in lockstep this rank's.
  void fail_request(std::string_view req_id, std::string_view message);

  // The grammar bitmask has a whole row for each of this rank's rows of logits. Drafts are given
  // for all of `req_ids`. A graph can capture `run` only in lockstep.
  Output step(const std::vector<ReqId>& req_ids, const RankLogits& logits,
              const RunOptions& run = {}, const PrepareOptions& prepare = {});
  std::shared_ptr<const ShardedBatch> prepare(const std::vector<ReqId>& req_ids,
                                              const PrepareOptions& options = {});
  Output run(const std::shared_ptr<const ShardedBatch>& batch, const RankLogits& logits,
             const RunOptions& options = {});

  // Every rank passes the same row for each of `req_ids`.
  void append(const std::vector<ReqId>& req_ids, const IntMatrix& token_ids,
              const std::int32_t* counts = nullptr);
  void truncate(std::string_view req_id, int output_len);

  // Except in `Layout::vocab`, these two read only the owner's logits.
  void score_prompt(std::string_view req_id, const RankLogits& logits, int start);
  std::vector<TracedStage> trace(std::string_view req_id, const RankLogits& logits,
                                 const IntMatrix& grammar_bitmask = {});

  // In lockstep, call this if your own checks refuse a call on this rank. If the other ranks made
  // that call, the next step then finds that the ranks differ.
  void note_refused_call();

  void reserve();
  void set_stream(void* stream);

  [[nodiscard]] TokenIds output_token_ids(std::string_view req_id) const;
  [[nodiscard]] int owner(std::string_view req_id) const;
  [[nodiscard]] std::uint64_t seed_of(std::string_view req_id) const;
  [[nodiscard]] Layout layout() const;
  [[nodiscard]] bool lockstep() const;
  [[nodiscard]] const RunnerConfig& config() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool contains(std::string_view req_id) const;
  // These two count only this rank's memory.
  [[nodiscard]] std::size_t memory_bytes() const;
  [[nodiscard]] std::size_t scratch_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace samedraw::dp
