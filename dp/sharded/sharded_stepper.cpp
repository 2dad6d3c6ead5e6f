#include "dp/sharded/sharded_stepper.h"

#include <bit>
#include <numeric>

#include "dp/group/channel.h"
#include "runner/checks.h"
#include "runner/outputs/manifest.h"

namespace samedraw::dp {
namespace {

// What the runner's own checks see in place of logits that have other rows or columns than a
// step's.
Logits stand_in(const RankLogits& logits, std::int64_t rows) {
  static constexpr float kUnread = 0;
  return {&kUnread, logits.dtype, rows, 0};
}

RunOptions for_whole_step(RunOptions options, Layout layout) {
  if (layout == Layout::rows) options.grammar_bitmask = {};
  return options;
}

}  // namespace

// One run of a batch.
class ShardedStepper::Run {
 public:
  Run(ShardedStepper& stepper, LockedRunner& runner, const ShardedBatch& batch,
      const RankLogits& logits, const RunOptions& options, std::uint64_t calls)
      : stepper_(stepper),
        group_(stepper.group_),
        runner_(runner),
        backend_(*runner.backend()),
        batch_(batch),
        messages_(batch.messages),
        logits_(logits),
        options_(options),
        calls_(calls),
        first_due_(messages_.first_bytes > 0),
        second_due_(messages_.second_bytes[0] > 0) {}

  Output operator()() {
    const int vocab_size = runner_.config().vocab_size;
    const bool sliced = batch_.layout == Layout::vocab;
    job_.rank = group_.rank();
    job_.ranks = group_.size();
    job_.columns =
        sliced ? static_cast<int>(std::min<std::int64_t>(logits_.columns, vocab_size)) : 0;
    const int width = batch_.capturable ? vocab_size : job_.columns;
    buffer_ = stepper_.memory_for(backend_, batch_, width);
    const StepMemory memory(batch_, job_.rank, width, buffer_.get());
    describe_job(memory);
    try {
      if (!backend_.capturing()) stepper_.upload(backend_, messages_, memory, calls_);
      if (batch_.moves_rows())
        exchange_.emplace(group_, logits_, vocab_size, batch_.rows_of, messages_.first_bytes);
      return runner_.run(batch_.whole, stand_in(logits_, batch_.rows),
                         for_whole_step(options_, batch_.layout),
                         [&](const StepJob& step) { launch(step, memory); });
    } catch (...) {
      release_others();
      throw;
    }
  }

 private:
  void describe_job(const StepMemory& memory) {
    const std::array arguments = {int{options_.commit}, job_.columns,
                                  job_.columns > 0 ? static_cast<int>(logits_.dtype) : 0};
    // A step with no entries launches nothing that could write this.
    job_.arguments = messages_.entries.empty() ? 0 : hash_of(std::as_bytes(std::span(arguments)));
    job_.entries = memory.entries;
    job_.first = {memory.first_sent, memory.first_received, memory.first_starts};
    job_.second = {memory.second_sent, memory.second_received, memory.second_starts};
    job_.sends_second = second_due_;
    job_.tile_max = memory.tile_max;
    job_.tile_stride = memory.tile_stride;
    job_.decisions = memory.decisions;
    job_.own_drafts = memory.own_drafts;
    if (!batch_.own) return;
    job_.own_outcomes = batch_.own->manifest->outcomes_at(memory.own_output);
    job_.own_table = batch_.own->manifest->table_at(memory.own_output);
  }

  void launch(const StepJob& step, const StepMemory& memory) {
    job_.step = step;
    if (batch_.layout == Layout::vocab) job_.step.logits = logits_;
    if (first_due_ || (batch_.own && step.drafts.data != nullptr))
      run_phase(ShardPhase::summarize, StepMode::edit);
    if (first_due_) {
      send_first();
      check_heads(job_.first, std::vector(job_.ranks, messages_.first_bytes));
    }
    const auto sum = [&] {
      if (batch_.own) sample_own(memory);
      run_phase(ShardPhase::sum, StepMode::edit);
    };
    if (batch_.whole->processed_rows > 0) {
      send_second_in_a_round(sum);
    } else {
      sum();
      if (second_due_) send_second();
    }
    if (job_.sends_second) check_heads(job_.second, messages_.second_bytes);
    run_phase(ShardPhase::finish, step.mode);
  }

  void run_phase(ShardPhase phase, StepMode mode) {
    job_.phase = phase;
    job_.step.mode = mode;
    if (job_.step.num_entries > 0) backend_.run(job_);
  }

  void sample_own(const StepMemory& memory) {
    const Manifest& manifest = *batch_.own->manifest;
    Output output{runner_.backend(), Buffer(buffer_, memory.own_output), batch_.own->manifest};
    const int drafts = manifest.max_tokens - 1;
    RunOptions options{options_.grammar_bitmask,
                       {memory.own_drafts, std::ssize(manifest.entries), drafts, drafts},
                       false,
                       &output};
    TakenRows grammar;
    if (exchange_) {
      grammar = TakenRows(backend_, options_.grammar_bitmask, batch_.rows_of[job_.rank]);
      options.grammar_bitmask = grammar.matrix();
    }
    runner_.run_part(batch_.own, exchange_ ? exchange_->logits() : logits_, options);
  }

  void send(const Messages& messages, std::span<const std::size_t> bytes) {
    const std::vector sends(job_.ranks, ByteSpan(messages.sent, bytes[job_.rank]));
    group_.channel().all_to_all(sends, messages.received, bytes);
  }

  void send_first() {
    first_due_ = false;
    if (exchange_) return exchange_->run(job_.first.sent, job_.first.received);
    send(job_.first, std::vector(job_.ranks, messages_.first_bytes));
  }

  void send_second() {
    second_due_ = false;
    send(job_.second, messages_.second_bytes);
  }

  // Logits processors run on the host, and a round brings their errors to every rank.
  void send_second_in_a_round(const std::function<void()>& sum) {
    const auto for_each_processed = [&](int rank, auto visit) {
      for (std::size_t i = 0; i < batch_.owners.size(); ++i) {
        if (batch_.owners[i] != rank) continue;
        const std::string& id = batch_.whole->manifest->entries[i].request->id;
        if (runner_.slot_of(id).has(Stage::logits_processors)) visit(id);
      }
    };
    second_due_ = false;
    const std::vector<Payload> payloads =
        group_.channel().exchange("the end of a step", [&](Round& round) {
          round.agree("the calls so far", digest(std::as_bytes(std::span(&calls_, 1))));
          sum();
          Writer errors;
          for_each_processed(
              job_.rank, [&](std::string_view id) { errors.text(runner_.processor_error(id)); });
          round.send_to_all({std::move(errors).bytes(), Buffer(buffer_, job_.second.sent),
                             messages_.second_bytes[job_.rank]});
        });
    std::byte* next = job_.second.received;
    for (int rank = 0; rank < job_.ranks; ++rank) {
      const std::string subject = concat("the results from rank ", rank);
      Reader errors(payloads[rank].host, subject);
      if (payloads[rank].data_bytes != messages_.second_bytes[rank])
        errors.reject("their size is wrong");
      backend_.copy(next, payloads[rank].data.get(), payloads[rank].data_bytes);
      next += payloads[rank].data_bytes;
      for_each_processed(rank, [&](std::string_view id) {
        runner_.set_processor_error(id, errors.text("the length of an error"));
      });
    }
  }

  // Where the host cannot read the messages, the last phase compares them, and fails every request.
  void check_heads(const Messages& messages, std::span<const std::size_t> bytes) {
    if (!backend_.on_host()) return;
    const std::byte* next = messages.received;
    for (int rank = 0; rank < job_.ranks; next += bytes[rank++]) {
      if (std::memcmp(next, messages.sent, sizeof(MessageHead)) == 0) continue;
      second_due_ = false;  // Every rank has seen the same, and stops here.
      throw std::runtime_error(concat("the ranks have drifted apart: rank ", rank,
                                      " has not made the same calls as rank ", job_.rank,
                                      ", or has failed in this step"));
    }
  }

  // After a failure on this rank alone, sends what the others wait for, with a head that they
  // refuse.
  void release_others() noexcept {
    try {
      const MessageHead spoiled{~calls_, static_cast<std::uint64_t>(job_.rank)};
      if (first_due_) {
        backend_.upload(job_.first.sent, &spoiled, sizeof spoiled);
        if (batch_.moves_rows() && !exchange_) return;
        send_first();
        if (backend_.on_host()) return;
      }
      if (!second_due_) return;
      if (batch_.whole->processed_rows > 0)
        return group_.abandon("its step failed", Status::failed);
      backend_.upload(job_.second.sent, &spoiled, sizeof spoiled);
      send_second();
    } catch (const std::exception&) {
      return;  // The others get the group's timeout, and the caller the first error.
    }
  }

  ShardedStepper& stepper_;
  Group& group_;
  LockedRunner& runner_;
  Backend& backend_;
  const ShardedBatch& batch_;
  const StepMessages& messages_;
  const RankLogits& logits_;
  const RunOptions& options_;
  std::uint64_t calls_;
  bool first_due_;
  bool second_due_;
  Buffer buffer_;
  ShardJob job_{};
  std::optional<VocabExchange> exchange_;
};

ShardedStepper::ShardedStepper(Group& group, Layout layout, bool allows_graphs,
                               const Owners& owners, Runner& runner)
    : group_(group),
      layout_(layout),
      allows_graphs_(allows_graphs),
      owners_(owners),
      runner_(runner) {}

std::shared_ptr<const ShardedBatch> ShardedStepper::prepare(const std::vector<ReqId>& req_ids,
                                                            const PrepareOptions& options,
                                                            bool for_step) {
  if (options.out != nullptr && !allows_graphs_) {
    refuse(
        "prepare's out is for captured steps, and a sharded step cannot be captured without "
        "lockstep");
  }
  LockedRunner runner(runner_);
  const bool for_graphs = allows_graphs_ && !for_step && !runner.backend()->on_host();
  auto batch = std::make_shared<ShardedBatch>(group_, layout_, owners_, req_ids, options, runner);
  if (options.out != nullptr && options.out->captured_drafts) check_replay(*batch, *options.out);
  batch->prepare(runner, req_ids, options, for_step || options.flat_top_n, for_graphs);
  return batch;
}

ShardedStepper::Shares ShardedStepper::shares_of(const ShardedBatch& batch) {
  Shares shares;
  for (std::size_t rank = 0; rank < batch.rows_of.size(); ++rank)
    shares.emplace_back(batch.requests_of[rank], batch.rows_of[rank].size());
  return shares;
}

void ShardedStepper::check_replay(const ShardedBatch& batch, const Output& out) const {
  if (batch.moves_rows())
    refuse("a step in which a request's rows move to its owner cannot be replayed into out");
  const auto captured = captured_shares_.find(out.buffer.get());
  if (captured != captured_shares_.end() && captured->second != shares_of(batch)) {
    refuse(
        "in layout 'rows', each rank must own as many requests and rows as in the run that was "
        "captured with out");
  }
}

Buffer ShardedStepper::memory_for(Backend& backend, const ShardedBatch& batch, int width) {
  const std::size_t bytes = StepMemory(batch, group_.rank(), width, nullptr).bytes;
  if (!batch.capturable) return backend.allocate(bytes);
  Buffer& fixed = fixed_memory_[std::bit_ceil(bytes)];
  if (!fixed) fixed = backend.allocate(std::bit_ceil(bytes));
  return fixed;
}

void ShardedStepper::upload(Backend& backend, const StepMessages& messages,
                            const StepMemory& memory, std::uint64_t calls) const {
  const auto* start = reinterpret_cast<std::byte*>(memory.entries);
  Bytes staged(memory.first_sent - start);
  const auto put = [&](const void* to, const auto& values) {
    const ByteSpan bytes = std::as_bytes(std::span(values));
    std::ranges::copy(bytes, staged.begin() + (static_cast<const std::byte*>(to) - start));
  };
  put(memory.entries, messages.entries);
  std::vector<std::int64_t> starts(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank)
    starts[rank] = rank * static_cast<std::int64_t>(messages.first_bytes);
  put(memory.first_starts, starts);
  std::exclusive_scan(messages.second_bytes.begin(), messages.second_bytes.end(), starts.begin(),
                      std::size_t{0});
  put(memory.second_starts, starts);
  backend.upload(memory.entries, staged.data(), staged.size());
  const MessageHead head{calls, 0};
  if (messages.first_bytes > 0) backend.upload(memory.first_sent, &head, sizeof head);
  backend.upload(memory.second_sent, &head, sizeof head);
}

void ShardedStepper::stage(const ShardedBatch& batch, std::uint64_t calls) {
  if (!batch.capturable) return;
  LockedRunner runner(runner_);
  Backend& backend = *runner.backend();
  const int width = runner.config().vocab_size;
  const Buffer buffer = memory_for(backend, batch, width);
  upload(backend, batch.messages, {batch, group_.rank(), width, buffer.get()}, calls);
  if (batch.own) runner.stage_part(batch.own);
}

void ShardedStepper::check_run(Round& round, const ShardedBatch& batch, const RankLogits& logits,
                               const RunOptions& options) {
  if (options.batch_processor) refuse("a sharded step cannot take a batch_processor");
  batch.check_run(group_, round, logits, options);
  // The output's layout settles the sizes of the messages.
  round.agree("the size of the output", std::to_string(batch.whole->manifest->bytes()));
  const LockedRunner runner(runner_);
  const int vocab_size = runner.config().vocab_size;
  if (layout_ == Layout::vocab) {
    check_slice(group_, round, logits, vocab_size);
  } else {
    check_logits(logits, vocab_size);
    check_bitmask(options.grammar_bitmask, logits.rows, vocab_size);
  }
  runner.check_run(*batch.whole, stand_in(logits, batch.rows), for_whole_step(options, layout_));
  if (batch.capturable || !runner.backend()->capturing()) return;
  refuse(allows_graphs_
             ? "a step in which a request's rows move to its owner cannot be captured in a graph"
             : "a sharded step can be captured in a graph only with lockstep");
}

Output ShardedStepper::run(const ShardedBatch& batch, const RankLogits& logits,
                           const RunOptions& options, std::uint64_t calls) {
  LockedRunner runner(runner_);
  Output output = Run(*this, runner, batch, logits, options, calls)();
  if (layout_ == Layout::rows && runner.backend()->capturing())
    captured_shares_[output.buffer.get()] = shares_of(batch);
  return output;
}

std::size_t ShardedStepper::memory_bytes() const {
  const LockedRunner lock(runner_);
  std::size_t bytes = 0;
  for (const auto& [size, buffer] : fixed_memory_) bytes += buffer ? size : 0;
  return bytes;
}

}  // namespace samedraw::dp
