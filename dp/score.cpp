#include "dp/score.h"

#include <algorithm>

#include "dp/group/channel.h"
#include "runner/scorer.h"

namespace samedraw::dp {
namespace {

void agree_on_call(Round& round, const RunnerConfig& config,
                   std::span<const std::int32_t> token_ids, const ScoreOptions& options) {
  const OnDevice& there = options.on_device;
  round.agree("vocab_size", config.vocab_size);
  round.agree("token_ids", describe_array(token_ids, there.token_ids));
  round.agree("temperature", describe_array(options.temperatures, there.temperatures));
  round.agree("top_n", options.top_n);
  round.agree("named_token_ids", describe_array<std::int32_t>(options.named_token_ids));
  round.agree("each token's named_token_ids",
              describe_array(options.own_named_ids, there.own_named_ids));
  round.agree("kept_token_ids", describe_array(options.kept_token_ids, there.kept_sets));
  round.agree("the offsets of kept_token_ids",
              describe_array(options.kept_offsets, there.kept_sets));
  round.agree("the ends of kept_token_ids", describe_array(options.kept_ends, there.kept_sets));
  round.agree("raw_logits", options.raw_logits);
  round.agree("entropy_over", options.entropy_over == EntropyOver::kept ? "kept" : "vocabulary");
  round.agree("on_nan", config.on_nan == OnNan::mask ? "mask" : "fail");
}

// The id of each rank's first column, and then the vocabulary's size.
std::vector<int> first_ids(std::span<const Payload> widths, int vocab_size) {
  std::vector<int> firsts = {0};
  for (const Payload& payload : widths) {
    Reader reader(payload.host, "a rank's number of columns");
    const int columns = reader.number("it", 0, INT32_MAX);
    firsts.push_back(firsts.back() + std::min(columns, vocab_size - firsts.back()));
  }
  if (firsts.back() < vocab_size)
    refuse("logits has ", firsts.back(), " columns on all ranks together, but vocab_size is ",
           vocab_size);
  return firsts;
}

// What one pass over a shard finds, with a record for each row. They are this rank's own until
// `gather` replaces them with those of every rank whose columns are not all padding.
template <class Record>
struct Records {
  Records() = default;
  Records(Backend& backend, std::int64_t rows, std::int64_t row_bytes)
      : buffer(backend.allocate(rows * row_bytes)),
        view{buffer.get(), row_bytes, rows * row_bytes, 1} {
    backend.fill(buffer.get(), 0, rows * row_bytes / 4);  // not every row writes its record
  }

  void gather(Group& group, std::span<const int> firsts) {
    std::vector<std::size_t> bytes(group.size());
    for (int rank = 0; rank < group.size(); ++rank)
      bytes[rank] = firsts[rank + 1] > firsts[rank] ? view.shard_bytes : 0;
    buffer = group.channel().all_to_all(
        std::vector<ByteSpan>(group.size(), {buffer.get(), bytes[group.rank()]}), bytes);
    view.data = buffer.get();
    view.shards = group.size() - static_cast<int>(std::count(bytes.begin(), bytes.end(), 0));
  }

  Buffer buffer;
  ShardRecords<Record> view{};
};

}  // namespace

ShardScores score(Group& group, RunnerConfig config, std::span<const Logits> blocks, int columns,
                  std::span<const std::int32_t> token_ids, const ScoreOptions& options,
                  SavedRows saved) {
  const std::int64_t rows = std::ssize(token_ids);
  config.stream = group.stream();
  std::optional<Scorer> scorer;
  Records<ScoredTop> tops;
  Records<ScoredSums> sums;
  const std::vector<Payload> widths = group.channel().exchange("score", [&](Round& round) {
    check_range("the number of columns of logits", columns, 0, INT32_MAX);
    if (config.device != group.backend()->device()) {
      refuse("logits is on ", config.device.name(), ", but the group is on ",
             group.backend()->device().name());
    }
    scorer.emplace(config, blocks, columns, token_ids, options, saved);
    scorer->reserve(std::min(columns, config.vocab_size));
    const ScoreJob& job = scorer->job();
    tops = {*group.backend(), rows, ScoredTop::bytes(job.vocabulary_entropy)};
    sums = {*group.backend(), rows, ScoredSums::bytes(job.report, job.vocabulary_entropy)};
    agree_on_call(round, config, token_ids, options);
    Writer writer;
    writer.number(columns);
    round.send_to_all({std::move(writer).bytes()});
  });
  const std::vector<int> firsts = first_ids(widths, config.vocab_size);

  ScoreJob job = scorer->job();
  job.first_id = firsts[group.rank()];
  job.vocab_size = firsts[group.rank() + 1] - job.first_id;
  if (rows == 0) return {scorer->scores(), job.first_id};
  // The ranks find each row's top logit together, and then sum their masses relative to it.
  const auto run = [&](ScorePass pass) {
    job.pass = pass;
    job.tops = tops.view;
    job.sums = sums.view;
    if (job.vocab_size > 0) scorer->run(job);
  };
  run(ScorePass::shard_tops);
  tops.gather(group, firsts);
  run(ScorePass::shard_sums);
  sums.gather(group, firsts);
  job.sums = sums.view;
  scorer->scores().backend->run(ScoreMergeJob{static_cast<int>(rows), job});
  return {scorer->scores(), job.first_id};
}

Scores score(Group& group, const RunnerConfig& config, std::span<const Logits> blocks, int columns,
             std::span<const std::int32_t> token_ids, const ScoreOptions& options) {
  return score(group, config, blocks, columns, token_ids, options, SavedRows{}).scores;
}

}  // namespace samedraw::dp
