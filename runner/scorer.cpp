#include "runner/scorer.h"

#include <algorithm>

#include "runner/backend_for.h"
#include "runner/checks.h"
#include "sampling/rules/scoring.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

void check_temperatures(std::span<const double> temperatures) {
  for (const double value : temperatures) {
    if (is_temperature(value)) continue;
    refuse<ParameterError>("temperature must be ", describe_allowed("temperature"), ", got ",
                           value);
  }
}

// `ScoreOptions` gives the kept sets' bounds in one of two forms. These two read either.
std::span<const std::int64_t> kept_starts(const ScoreOptions& options) {
  const bool has_last_end = options.kept_ends.empty() && !options.kept_offsets.empty();
  return options.kept_offsets.first(options.kept_offsets.size() - (has_last_end ? 1 : 0));
}

std::span<const std::int64_t> kept_ends(const ScoreOptions& options) {
  const bool apart = !options.kept_ends.empty() || options.kept_offsets.empty();
  return apart ? options.kept_ends : options.kept_offsets.subspan(1);
}

// Checks each row's kept set and named ids, where the host can read them. An ignored row's may be
// anything.
void check_own_ids(std::span<const std::int32_t> token_ids, const ScoreOptions& options,
                   int vocab_size) {
  const OnDevice& there = options.on_device;
  const KeptIds kept{options.kept_token_ids.data(), kept_starts(options).data(),
                     kept_ends(options).data(), std::ssize(options.kept_token_ids)};
  const bool has_sets = !options.kept_offsets.empty() && !there.kept_sets;
  const std::span named = there.own_named_ids ? IdSpan{} : options.own_named_ids;
  for (int row = 0; row < std::ssize(token_ids); ++row) {
    if (has_sets && !kept.is_inside(row))
      refuse("the offsets of kept_token_ids must rise, within its ", kept.size, " ids");
    if (!there.token_ids && token_ids[row] == kIgnoredToken) continue;
    if (has_sets) check_token_ids("kept_token_ids", kept.of(row), vocab_size, kPaddingToken);
    const std::size_t each = named.size() / token_ids.size();
    check_token_ids("named_token_ids", named.subspan(row * each, each), vocab_size, kPaddingToken);
  }
}

// How many tokens each row names.
int num_named(const ScoreOptions& options, std::int64_t rows) {
  const std::int64_t own = std::ssize(options.own_named_ids);
  if (own == 0) return static_cast<int>(options.named_token_ids.size());
  if (!options.named_token_ids.empty()) refuse("give named_token_ids or own_named_ids, not both");
  if (rows == 0 || own % rows != 0)
    refuse("own_named_ids has ", own, " ids, which is no multiple of the ", rows, " tokens");
  check_range<LimitError>("the number of named_token_ids in a row", own / rows, 0, kMaxListSize);
  return static_cast<int>(own / rows);
}

// Checks a call, and describes its results. Their buffer is still to be allocated.
Scores checked_scores(const RunnerConfig& config, std::span<const Logits> blocks, int columns,
                      std::span<const std::int32_t> token_ids, const ScoreOptions& options) {
  config.validate();
  const int vocab_size = config.vocab_size;
  std::int64_t rows = 0;
  for (const Logits& block : blocks) {
    if (columns > 0) check_logits(block, columns);
    rows += block.rows;
  }
  const OnDevice& there = options.on_device;
  check_range("the number of token_ids", std::ssize(token_ids), 0, INT32_MAX);
  check_count("token_ids", token_ids.size(), rows);
  if (!there.token_ids) check_token_ids("token_ids", token_ids, vocab_size, kIgnoredToken);
  check_range("top_n", options.top_n, 0, INT32_MAX);
  check_token_ids("named_token_ids", options.named_token_ids, vocab_size, kPaddingToken);
  if (!options.kept_offsets.empty() || !options.kept_ends.empty()) {
    check_count("kept_token_ids", kept_starts(options).size(), rows);
    check_count("kept_ends", kept_ends(options).size(), rows);
  }
  const std::size_t most_shared = there.temperatures ? 0 : 1;
  if (options.temperatures.size() > most_shared)
    check_count("temperature", options.temperatures.size(), rows);
  if (!there.temperatures) check_temperatures(options.temperatures);

  const ReportOptions report{
      .logprobs = true,
      .mode = options.raw_logits ? LogprobsMode::raw_logits : LogprobsMode::processed_logprobs,
      .entropy = true,
      .top_n = std::min(options.top_n, vocab_size),
      .num_named = num_named(options, rows)};
  check_own_ids(token_ids, options, vocab_size);
  return {
      backend_for(config), {}, vocab_size, report, TableShape::uniform(rows, report, vocab_size)};
}

template <class T>
void advance(T*& array, std::int64_t count) {
  if (array != nullptr) array += count;
}

// Skips `rows` rows in the arrays that a `ScoreJob` and a `GradientJob` both have.
template <class Job>
void advance_rows(Job& job, std::int64_t rows) {
  advance(job.kept.starts, rows);
  advance(job.kept.ends, rows);
  advance(job.saved.rows, rows);
  advance(job.saved.sets, rows);
}

}  // namespace

template <class T>
const T* Scorer::on_device(std::span<const T> values, bool is_there) {
  if (values.empty()) return nullptr;
  return is_there ? values.data()
                  : as<T>(uploads_.emplace_back(uploaded(*scores_.backend, values)));
}

Scorer::Scorer(const RunnerConfig& config, std::span<const Logits> blocks, int columns,
               std::span<const std::int32_t> token_ids, const ScoreOptions& options,
               SavedRows saved)
    : blocks_(blocks),
      scores_(checked_scores(config, blocks, columns, token_ids, options)),
      trim_(*scores_.backend) {
  const std::size_t bytes = scores_.shape.bytes();
  scores_.buffer =
      config.allocate_output ? config.allocate_output(bytes) : scores_.backend->allocate(bytes);
  const OnDevice& there = options.on_device;
  std::span<const double> temperatures = options.temperatures;
  std::vector<double> repeated;
  if (temperatures.size() == 1 && !there.temperatures) {
    repeated.assign(token_ids.size(), temperatures[0]);
    temperatures = repeated;
  }
  job_.vocab_size = config.vocab_size;
  job_.whole_vocab_size = config.vocab_size;
  job_.token_ids = on_device(token_ids, there.token_ids);
  job_.temperatures = on_device(temperatures, there.temperatures);
  job_.report = scores_.report;
  if (options.own_named_ids.empty()) {
    job_.named.ids = on_device<std::int32_t>(options.named_token_ids, false);
  } else {
    job_.named.ids = on_device(options.own_named_ids, there.own_named_ids);
    job_.named.stride = job_.report.num_named;
  }
  job_.kept = {on_device(options.kept_token_ids, there.kept_sets),
               on_device(kept_starts(options), there.kept_sets),
               on_device(kept_ends(options), there.kept_sets), std::ssize(options.kept_token_ids)};
  job_.table = scores_.table();
  job_.saved = saved;
  job_.vocabulary_entropy = job_.kept.given() && options.entropy_over == EntropyOver::vocabulary;
  job_.masks_nans = config.on_nan == OnNan::mask;
  job_.unchecked = there.token_ids || there.temperatures || there.kept_sets || there.own_named_ids;
}

void Scorer::reserve(int columns) {
  for (const Logits& block : blocks_) {
    if (block.rows == 0 || columns == 0) continue;
    scores_.backend->reserve({.vocab_size = columns,
                              .rows = block.rows,
                              .long_lists = needs_long_lists(job_.report),
                              .bans = job_.kept.given()});
  }
}

void Scorer::run(ScoreJob job) {
  for (const Logits& block : blocks_) {
    if (block.rows == 0) continue;
    job.logits = block;
    scores_.backend->run(job);
    advance(job.token_ids, block.rows);
    advance(job.temperatures, block.rows);
    advance(job.named.ids, block.rows * job.named.stride);
    advance_rows(job, block.rows);
    advance(job.tops.data, block.rows * job.tops.row_bytes);
    advance(job.sums.data, block.rows * job.sums.row_bytes);
    job.place = job.place.after(block.rows, job.report, job.vocab_size);
  }
}

Scores score(const RunnerConfig& config, std::span<const Logits> blocks,
             std::span<const std::int32_t> token_ids, const ScoreOptions& options,
             SavedRows saved) {
  Scorer scorer(config, blocks, config.vocab_size, token_ids, options, saved);
  scorer.reserve(config.vocab_size);
  scorer.run(scorer.job());
  return scorer.scores();
}

Scores score(const RunnerConfig& config, std::span<const Logits> blocks,
             std::span<const std::int32_t> token_ids, const ScoreOptions& options) {
  return score(config, blocks, token_ids, options, SavedRows{});
}

void score_gradient(const RunnerConfig& config, std::span<const Logits> blocks, GradientJob job) {
  const std::shared_ptr<Backend> backend = backend_for(config);
  for (const Logits& block : blocks) {
    if (block.rows == 0 || job.columns == 0) continue;
    job.logits = block;
    backend->run(job);
    job.out = static_cast<char*>(job.out) + block.rows * job.columns * size_of(block.dtype);
    advance_rows(job, block.rows);
    advance(job.by_logprob, block.rows);
    advance(job.by_entropy, block.rows);
    advance(job.other_ids, block.rows * job.num_others);
    advance(job.by_others, block.rows * job.num_others);
    advance(job.by_others_total, block.rows);
  }
}

}  // namespace samedraw
