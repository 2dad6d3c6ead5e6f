// The calls that need no runner: `sample` and `derive_seed`.
#include "samedraw/stateless.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <deque>

#include "bindings/module.h"
#include "samedraw/seeds.h"

namespace samedraw::python {
namespace {

std::vector<TokenIds> lists_from(py::handle lists, const char* name, bool prompt) {
  if (lists.is_none()) return {};
  return token_lists_from(lists, {name, "a list of token ids for each row"}, prompt);
}

SampleOptions options_from(py::handle prompts, py::handle outputs, py::handle positions,
                           py::handle logprobs_width, py::handle failed_rows) {
  SampleOptions options{.prompt_token_ids = lists_from(prompts, "prompt_token_ids", true),
                        .output_token_ids = lists_from(outputs, "output_token_ids", false)};
  if (!positions.is_none()) {
    const Name name{"positions", "a list of integers in [0, 2^32)"};
    for (const py::handle item : items_from(positions, name)) {
      const Int position = int_from(item, name);
      if (position < 0 || position > UINT32_MAX) name.wrong_value(item);
      options.positions.push_back(static_cast<std::uint32_t>(position));
    }
  }
  options.logprobs_width = optional_int32_from(logprobs_width, "logprobs_width");
  if (!failed_rows.is_none()) {
    const Name name{"failed_rows", "a dict from row numbers to messages"};
    for_each_item(failed_rows, name, [&](py::handle row, py::handle message) {
      options.failed_rows[int32_from(row, "each of failed_rows")] = text_from(message, name);
    });
  }
  return options;
}

// What both forms of `sample` take: the runner's options, and the tensors on its device.
struct Call {
  Call(const py::dict& runner_options, py::handle given_logits, py::handle grammar_bitmask)
      : config(config_from(runner_options)),
        logits(logits_from(given_logits, config.device, config.vocab_size)),
        grammar(ints_from(grammar_bitmask, "grammar_bitmask", config.device, false)) {}

  OutputHandle run(std::span<const SamplingParams* const> params, SampleOptions options) {
    options.grammar_bitmask = grammar.view;
    const WithoutGil scope(config.device);
    config.stream = scope.stream;
    return sample(config, logits.view, params, options);
  }

  RunnerConfig config;
  Held<Logits> logits;
  Held<IntMatrix> grammar;
  PinnedStorages pinned{logits.tensor, grammar.tensor};
};

OutputHandle sample_rows(const py::dict& runner_options, py::handle logits,
                         const std::vector<const SamplingParams*>& params, py::handle prompts,
                         py::handle outputs, py::handle positions, py::handle grammar_bitmask,
                         py::handle logprobs_width, py::handle failed_rows) {
  Call call(runner_options, logits, grammar_bitmask);
  return call.run(params, options_from(prompts, outputs, positions, logprobs_width, failed_rows));
}

// An engine that schedules ahead leaves -1 in an output for a token that is still in flight.
void drop_placeholders(TokenIds& output) {
  if (std::ranges::count(output, -1) > 0) std::erase_if(output, [](int id) { return id < 0; });
}

// For an engine's batch, whose parameters come as a list for each field. That saves making a
// SamplingParams in Python for each row.
OutputHandle sample_columns(const py::dict& runner_options, py::handle logits,
                            const py::dict& columns, const py::list& own, py::handle prompts,
                            py::handle outputs, py::handle positions, py::handle grammar_bitmask,
                            py::handle failed_rows) {
  Call call(runner_options, logits, grammar_bitmask);
  SampleOptions options = options_from(prompts, outputs, positions, py::none(), failed_rows);
  std::ranges::for_each(options.output_token_ids, drop_placeholders);
  const std::vector<SamplingParams> params = params_from_columns(columns, own, options.failed_rows);
  std::vector<const SamplingParams*> each;
  each.reserve(params.size());
  for (const SamplingParams& one : params) each.push_back(&one);
  return call.run(each, std::move(options));
}

std::int64_t derive_seed_from(const py::tuple& given) {
  const Name name{"each part of a seed", "a str or a 64-bit integer"};
  std::deque<std::string> texts;
  std::vector<SeedPart> parts;
  for (const py::handle part : given) {
    if (py::isinstance<py::str>(part)) {
      parts.emplace_back(texts.emplace_back(text_from(part, name)));
    } else {
      parts.emplace_back(seed_from(part, name));
    }
  }
  return derive_seed(parts);
}

}  // namespace

void bind_stateless(py::module_& module) {
  module.def("derive_seed", derive_seed_from);
  module.def("sample", sample_rows);
  module.def("sample_columns", sample_columns);
}

}  // namespace samedraw::python
