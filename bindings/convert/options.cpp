// The options of a runner and of a step, from Python's arguments.
#include <unordered_map>

#include "bindings/module.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// An element for each entry of `req_ids`, from a mapping whose keys are some of those ids.
template <class T, class F>
std::vector<T> by_entry(const ReqIds& req_ids, py::handle mapping, Name name, F convert) {
  std::unordered_map<std::string_view, std::size_t> entries;
  for (std::size_t i = 0; i < req_ids.ids.size(); ++i) {
    if (const ReqId& id = req_ids.ids[i]) entries[*id] = i;
  }
  std::vector<T> values(req_ids.ids.size());
  for_each_item(mapping, name, [&](py::handle id, py::handle value) {
    const auto found = entries.find(req_id_from(id));
    if (found == entries.end())
      refuse(name.name, " names request '", req_id_from(id), "', which is not in req_ids");
    values[found->second] = convert(value);
  });
  return values;
}

std::vector<int> draft_counts_from(const ReqIds& req_ids, py::handle given) {
  const Name name{"num_drafts", "a list of integers"};
  const auto count_from = [](py::handle count) { return int32_from(count, "num_drafts"); };
  if (py::hasattr(given, "items")) return by_entry<int>(req_ids, given, name, count_from);
  std::vector<int> counts;
  for (const py::handle count : items_from(given, name)) counts.push_back(count_from(count));
  if (counts.size() != req_ids.ids.size())
    refuse("num_drafts has ", counts.size(), " entries, but req_ids has ", req_ids.ids.size());
  return counts;
}

}  // namespace

RunnerConfig config_from(const py::dict& options) {
  const auto ids = [&](const char* name) { return token_ids_from(options[name], name); };
  const auto integer = [&](const char* name) { return int32_from(options[name], name); };
  RunnerConfig config{
      .vocab_size = integer("vocab_size"),
      .max_num_reqs = integer("max_num_reqs"),
      .device = Device::parse(text_from(options["device"], {"device", "a str"})),
      .eos_token_ids = ids("eos_token_ids"),
      .stop = bool_from(options["stop"], {"stop", "true or false"}),
      .max_model_len = integer("max_model_len"),
      .think_start_ids = ids("think_start_ids"),
      .think_end_ids = ids("think_end_ids"),
      .think_closing_ids = ids("think_closing_ids"),
      .threads = torch_threads(),
      .on_nan = parse_on_nan(choice_from(options["on_nan"], {"on_nan", "'fail' or 'mask'"})),
  };
  if (!options["seed"].is_none())
    config.seed = static_cast<std::uint64_t>(seed_from(options["seed"], {"seed"}));
  if (const py::object limit = options["memory_limit"]; !limit.is_none()) {
    const Name name{"memory_limit", "a number of bytes, 1 or more"};
    if (int_from(limit, name) < 1) name.wrong_value(limit);
    config.memory_limit = int_from(limit, name);
  }
  if (const py::object watermark = options["watermark"]; !watermark.is_none())
    config.watermark = watermark.cast<Watermark>();
  config.allocate_output = config.allocate_scratch = torch_allocator(config.device);
  return config;
}

PrepareOptions prepare_options_from(const ReqIds& req_ids, py::handle drafts, py::handle num_drafts,
                                    py::handle logprobs_width) {
  PrepareOptions options{.logprobs_width = optional_int32_from(logprobs_width, "logprobs_width")};
  if (!drafts.is_none() && !is_tensor(drafts)) {
    const Name name{"draft_token_ids", "a dict from request ids to token ids, or a tensor"};
    options.draft_token_ids = by_entry<TokenIds>(req_ids, drafts, name, [](py::handle ids) {
      return token_ids_from(ids, "draft_token_ids");
    });
  } else if (!drafts.is_none() && num_drafts.is_none()) {
    refuse("draft_token_ids in a tensor need num_drafts, which says how many each request has");
  }
  if (!num_drafts.is_none()) options.num_drafts = draft_counts_from(req_ids, num_drafts);
  return options;
}

}  // namespace samedraw::python
