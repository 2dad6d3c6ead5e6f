// Runs a checked step of a sharded runner: its three phases, and the two messages between them. See
// sampling/jobs/shard_job.h for what each phase does.
#include "dp/group/channel.h"
#include "dp/sharded/sharded_stepper.h"

namespace samedraw::dp {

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
      if (!backend_.capturing()) memory.upload(backend_, messages_, calls_);
      if (batch_.moves_rows())
        exchange_.emplace(group_, logits_, vocab_size, batch_.rows_of, messages_.first_bytes);
      return runner_.run(batch_.whole, batch_.whole_logits(logits_), batch_.whole_options(options_),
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
    // The kernels put this in the messages' heads. With no entries none runs, and the heads keep 0.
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
      run_phase(ShardPhase::offer, StepMode::edit);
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

  // Samples the requests that this rank owns, in an ordinary step that commits nothing.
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
    group_.channel().all_to_all(sends, bytes, messages.received);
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

  // For a step with logits processors. They run on each owner's host, so the second message goes in
  // a round, which also brings every rank the text of their errors.
  void send_second_in_a_round(const std::function<void()>& sum) {
    const auto for_each_processed = [&](int rank, auto visit) {
      for (std::size_t i = 0; i < batch_.owners.size(); ++i) {
        if (batch_.owners[i] != rank) continue;
        const std::string_view id = batch_.whole->manifest->entries[i].request->id;
        if (runner_.has_processors(id)) visit(id);
      }
    };
    second_due_ = false;
    const std::vector<Payload> payloads =
        group_.channel().exchange("the end of a step", [&](Round& round) {
          round.agree("the calls so far", calls_);
          sum();
          Writer errors;
          for_each_processed(job_.rank,
                             [&](std::string_view id) { errors.text(runner_.error(id)); });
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
        runner_.set_error(id, errors.text("the length of an error"));
      });
    }
  }

  // Throws unless every rank's message has the same head as this rank's. On a GPU the last phase
  // compares the heads instead, and fails every request if they differ.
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

  // After a failure on this rank alone, the others would wait for its messages for ever. This sends
  // those messages with a wrong head, so that the others fail too.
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
  // Whether the other ranks still wait for each message from this one.
  bool first_due_;
  bool second_due_;
  Buffer buffer_;
  ShardJob job_{};
  std::optional<VocabExchange> exchange_;
};

Output ShardedStepper::run(const ShardedBatch& batch, const RankLogits& logits,
                           const RunOptions& options, std::uint64_t calls) {
  LockedRunner runner(runner_);
  Output output = Run(*this, runner, batch, logits, options, calls)();
  if (layout_ == Layout::rows && runner.backend()->capturing())
    captured_shares_[output.buffer.get()] = shares_of(batch);
  return output;
}

}  // namespace samedraw::dp
