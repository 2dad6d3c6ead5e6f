// Scores and their gradient. The caller, samedraw.scoring, has already given each array the right
// type, length and device.
#include "dp/score.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "runner/scorer.h"

namespace samedraw::python {
namespace {

// The memory of a tensor whose elements have `width` bytes, as an array of `T`.
template <class T>
std::span<T> span_of(py::handle tensor, std::size_t width = sizeof(T)) {
  const std::span<std::byte> bytes = bytes_of(tensor, width);
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

SavedRows saved_rows(py::handle stats, py::handle set_stats) {
  return {span_of<RowStats>(stats, 4).data(), span_of<SetStats>(set_stats, 4).data()};
}

struct Blocks {
  Blocks(const py::list& tensors, Device device, int least_columns) {
    for (const py::handle tensor : tensors)
      views.push_back(held.emplace_back(logits_from(tensor, device, least_columns)).view);
  }

  std::vector<Held<Logits>> held;
  std::vector<Logits> views;
};

// Returns the scores, and the id of the first column. With a group, the rows are a shard's.
std::pair<Scores, int> score_blocks(const py::dict& runner_options, const py::list& tensors,
                                    py::handle token_ids, py::handle temperatures,
                                    py::handle named_ids, py::handle kept_ids,
                                    py::handle kept_starts, py::handle kept_ends,
                                    std::array<bool, 4> on_device, py::handle top_n,
                                    bool raw_logits, bool vocabulary_entropy, py::handle stats,
                                    py::handle set_stats, dp::Group* group, int columns) {
  RunnerConfig config = config_from(runner_options);
  const Blocks blocks(tensors, config.device, group == nullptr ? config.vocab_size : columns);
  const ScoreOptions options{
      .temperatures = span_of<const double>(temperatures),
      .top_n = int32_from(top_n, "top_n"),
      .kept_token_ids = span_of<const std::int32_t>(kept_ids),
      .kept_offsets = span_of<const std::int64_t>(kept_starts),
      .raw_logits = raw_logits,
      .on_device = {.token_ids = on_device[0],
                    .temperatures = on_device[1],
                    .kept_sets = on_device[3],
                    .own_named_ids = on_device[2]},
      .own_named_ids = span_of<const std::int32_t>(named_ids),
      .entropy_over = vocabulary_entropy ? EntropyOver::vocabulary : EntropyOver::kept,
      .kept_ends = span_of<const std::int64_t>(kept_ends)};
  const auto tokens = span_of<const std::int32_t>(token_ids);
  const SavedRows saved = saved_rows(stats, set_stats);
  const WithoutGil scope(config.device);
  config.stream = scope.stream;
  if (group == nullptr) return {score(config, blocks.views, tokens, options, saved), 0};
  group->set_stream(config.stream);
  dp::ShardScores shard = dp::score(*group, config, blocks.views, columns, tokens, options, saved);
  return {std::move(shard.scores), shard.first_id};
}

void write_gradient(const py::dict& runner_options, const py::list& tensors, int first_id,
                    int columns, py::handle out, py::handle stats, py::handle set_stats,
                    py::handle kept_ids, py::handle kept_starts, py::handle kept_ends,
                    bool raw_logits, bool vocabulary_entropy, py::handle by_logprob,
                    py::handle by_entropy, int num_others, py::handle other_ids,
                    py::handle by_others, py::handle by_others_total) {
  RunnerConfig config = config_from(runner_options);
  const Blocks blocks(tensors, config.device, columns);
  if (blocks.views.empty()) return;
  const auto kept = span_of<const std::int32_t>(kept_ids);
  const GradientJob job{.logits = {},
                        .first_id = first_id,
                        .size = std::clamp(config.vocab_size - first_id, 0, columns),
                        .columns = columns,
                        .out = bytes_of(out, size_of(blocks.views[0].dtype)).data(),
                        .saved = saved_rows(stats, set_stats),
                        .kept = {kept.data(), span_of<const std::int64_t>(kept_starts).data(),
                                 span_of<const std::int64_t>(kept_ends).data(), std::ssize(kept)},
                        .raw_logits = raw_logits,
                        .vocabulary_entropy = vocabulary_entropy,
                        .by_logprob = span_of<const float>(by_logprob).data(),
                        .by_entropy = span_of<const float>(by_entropy).data(),
                        .num_others = num_others,
                        .other_ids = span_of<const std::int32_t>(other_ids).data(),
                        .by_others = span_of<const float>(by_others).data(),
                        .by_others_total = span_of<const float>(by_others_total).data()};
  const WithoutGil scope(config.device);
  config.stream = scope.stream;
  score_gradient(config, blocks.views, job);
}

}  // namespace

void bind_score(py::module_& module) {
  module.attr("row_stats_words") = sizeof(RowStats) / 4;
  module.attr("set_stats_words") = sizeof(SetStats) / 4;
  module.def("int32_from",
             [](py::handle value, const char* name) { return int32_from(value, name); });
  module.def("token_ids_from",
             [](py::handle ids, const char* name) { return token_ids_from(ids, name); });
  module.def("score", score_blocks);
  module.def("score_gradient", write_gradient);
}

}  // namespace samedraw::python
