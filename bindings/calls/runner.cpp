// The runner, and the sharded one, which has the same calls. Every call releases the GIL, since it
// may wait for another thread's.
#include "samedraw/runner.h"

#include <pybind11/stl.h>

#include <unordered_map>

#include "bindings/module.h"
#include "samedraw/dp/sharded_runner.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// Holds the one that its runner prepared.
struct BatchHandle {
  std::shared_ptr<const Batch> batch = {};
  std::shared_ptr<const dp::ShardedBatch> sharded = {};
};

auto& batch_of(BatchHandle& handle, const Runner& /*runner*/) { return handle.batch; }
auto& batch_of(BatchHandle& handle, const dp::ShardedRunner& /*runner*/) { return handle.sharded; }

Held<Logits> logits_for(const Runner& runner, py::handle tensor) {
  return logits_from(tensor, runner.config().device, runner.config().vocab_size);
}

Held<dp::RankLogits> logits_for(const dp::ShardedRunner& runner, py::handle tensor) {
  const int least = runner.layout() == dp::Layout::vocab ? 0 : runner.config().vocab_size;
  Held<Logits> held = logits_from(tensor, runner.config().device, least);
  return {{held.view, columns_of(held)}, std::move(held.tensor)};
}

// Calls `work` without the GIL, on torch's current stream.
template <class R, class F>
auto released(R& runner, F work) {
  const Device device = runner.config().device;
  void* stream = current_stream(device);
  const py::gil_scoped_release no_gil;
  if (device.kind == Device::Kind::cpu) return work();
  const auto guard = select_device(device);
  std::unique_lock<std::recursive_mutex> held;
  if constexpr (std::is_same_v<R, Runner>) {
    held = runner.hold_stream(stream);
  } else {
    runner.set_stream(stream);
  }
  return work();
}

OutputHandle::Writing output_from(py::handle out) {
  return out.is_none() ? nullptr : out.cast<OutputHandle&>().write();
}

// The tensors of a `run`.
template <class R>
class RunArguments {
 public:
  RunArguments(const R& runner, py::handle logits, py::handle grammar_bitmask, py::handle drafts,
               bool commit, py::handle out, py::handle batch_processor = py::none())
      : logits_(logits_for(runner, logits)),
        grammar_(ints_from(grammar_bitmask, "grammar_bitmask", runner.config().device, false)),
        drafts_(ints_from(drafts, "draft_token_ids", runner.config().device, true)),
        out_(output_from(out)),
        options_{grammar_.view, drafts_.view, commit, out_.get(),
                 batch_processor_from(batch_processor, runner.config().device)} {}

  [[nodiscard]] const auto& logits() const { return logits_.view; }
  [[nodiscard]] const RunOptions& options() const { return options_; }

 private:
  decltype(logits_for(std::declval<const R&>(), {})) logits_;
  Held<IntMatrix> grammar_;
  Held<IntMatrix> drafts_;
  OutputHandle::Writing out_;
  RunOptions options_;
  PinnedStorages pinned_{logits_.tensor, grammar_.tensor, drafts_.tensor};
};

// Calls set(entry, value) for each item of a mapping from request ids.
template <class F>
void by_entry(const ReqIds& req_ids, py::handle mapping, const char* name, F set) {
  std::unordered_map<std::string_view, std::size_t> entries;
  for (std::size_t i = 0; i < req_ids.ids.size(); ++i) {
    if (const ReqId& id = req_ids.ids[i]) entries[*id] = i;
  }
  for (const py::handle item : mapping.attr("items")()) {
    const auto pair = item.cast<py::tuple>();
    const auto found = entries.find(req_id_from(pair[0]));
    if (found == entries.end())
      refuse(name, " names request '", req_id_from(pair[0]), "', which is not in req_ids");
    set(found->second, pair[1]);
  }
}

template <class R>
OutputHandle step(R& runner, py::handle ids, py::handle logits, py::handle grammar_bitmask,
                  py::handle drafts, py::handle num_drafts, py::handle logprobs_width, bool commit,
                  py::handle out, py::handle batch_processor) {
  const ReqIds req_ids(ids);
  const PrepareOptions prepare = prepare_options_from(req_ids, drafts, num_drafts, logprobs_width);
  const RunArguments run(runner, logits, grammar_bitmask,
                         num_drafts.is_none() ? py::handle(Py_None) : drafts, commit, out,
                         batch_processor);
  return released(runner,
                  [&] { return runner.step(req_ids.ids, run.logits(), run.options(), prepare); });
}

template <class R>
BatchHandle prepare(R& runner, py::handle ids, py::handle drafts, py::handle num_drafts,
                    py::handle logprobs_width, py::handle out) {
  const ReqIds req_ids(ids);
  PrepareOptions options = prepare_options_from(req_ids, drafts, num_drafts, logprobs_width);
  const OutputHandle::Writing written = output_from(out);
  options.out = written.get();
  BatchHandle handle;
  batch_of(handle, runner) = released(runner, [&] { return runner.prepare(req_ids.ids, options); });
  return handle;
}

template <class R>
OutputHandle run(R& runner, BatchHandle& handle, py::handle logits, py::handle grammar_bitmask,
                 py::handle drafts, bool commit, py::handle out, py::handle batch_processor) {
  const RunArguments arguments(runner, logits, grammar_bitmask, drafts, commit, out,
                               batch_processor);
  return released(runner, [&] {
    return runner.run(batch_of(handle, runner), arguments.logits(), arguments.options());
  });
}

// `ids` is request ids, or a batch from `prepare_proposal`.
OutputHandle propose(Runner& runner, py::handle ids, py::handle logits, py::handle drafts,
                     py::handle grammar_bitmask, py::handle batch_processor) {
  const RunArguments arguments(runner, logits, grammar_bitmask, drafts, false, py::none(),
                               batch_processor);
  const RunOptions& run = arguments.options();
  const ProposeOptions options{run.draft_token_ids, run.grammar_bitmask, run.batch_processor};
  const auto call = [&](const auto& requests) {
    return released(runner, [&] { return runner.propose(requests, arguments.logits(), options); });
  };
  if (py::isinstance<BatchHandle>(ids)) return call(ids.cast<const BatchHandle&>().batch);
  return call(ReqIds(ids).ids);
}

BatchHandle prepare_proposal(Runner& runner, py::handle ids, py::handle max_drafts) {
  const ReqIds req_ids(ids);
  const int most = int32_from(max_drafts, "max_drafts");
  return {released(runner, [&] { return runner.prepare_proposal(req_ids.ids, most); })};
}

template <class R>
void add_request(R& runner, py::handle id, py::handle prompt, const SamplingParams& params,
                 py::handle output) {
  const std::string_view req_id = req_id_from(id);
  const TokenIds prompt_ids = token_ids_from(prompt, "prompt_token_ids", true);
  const TokenIds output_ids = token_ids_from(output, "output_token_ids");
  std::optional<SamplingParams> own;
  if (!params.logits_processors.empty())
    give_processors(own.emplace(params), py::cast(&runner, py::return_value_policy::reference));
  released(runner,
           [&] { runner.add_request(req_id, prompt_ids, own ? *own : params, output_ids); });
}

// `counts` is None or one row.
template <class R>
void append(R& runner, py::handle ids, py::handle token_ids, py::handle counts) {
  const ReqIds req_ids(ids);
  const auto tokens = ints_from(token_ids, "token_ids", runner.config().device, true);
  const auto lengths = ints_from(counts, "counts", runner.config().device, true);
  if (!counts.is_none() && lengths.view.columns != std::ssize(req_ids.ids)) {
    refuse("counts has ", lengths.view.columns, " entries, but req_ids has ", req_ids.ids.size());
  }
  released(runner, [&] { runner.append(req_ids.ids, tokens.view, lengths.view.data); });
}

template <class R>
py::list trace(R& runner, py::handle id, py::handle logits, py::handle grammar_bitmask) {
  const std::string_view req_id = req_id_from(id);
  const RunArguments arguments(runner, logits, grammar_bitmask, py::none(), false, py::none());
  const auto stages = std::make_shared<std::vector<TracedStage>>(released(runner, [&] {
    return runner.trace(req_id, arguments.logits(), arguments.options().grammar_bitmask);
  }));
  py::list result;
  for (TracedStage& stage : *stages) {
    result.append(py::make_tuple(
        kStageNames[static_cast<int>(stage.stage)],
        tensor_over(Buffer(stages, nullptr), stage.logits.data(), {std::ssize(stage.logits)}, {})));
  }
  return result;
}

// False for anything that cannot be an id.
template <class R>
bool contains(const R& runner, py::handle id) {
  if (PyUnicode_AsUTF8AndSize(id.ptr(), nullptr) == nullptr) {
    PyErr_Clear();
    return false;
  }
  const std::string_view req_id = req_id_from(id);
  const py::gil_scoped_release no_gil;
  return runner.contains(req_id);
}

template <class R>
py::class_<R> bind_calls(py::module_& module, const char* name) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  return py::class_<R>(module, name, owns_processors())
      .def("add_request", add_request<R>)
      .def("step", step<R>)
      .def("prepare", prepare<R>)
      .def("run", run<R>)
      .def("append", append<R>)
      .def("trace", trace<R>)
      .def("remove_request",
           [](R& runner, py::handle id) {
             released(runner, [&, req_id = req_id_from(id)] { runner.remove_request(req_id); });
           })
      .def("fail_request",
           [](R& runner, py::handle id, const std::string& message) {
             released(runner,
                      [&, req_id = req_id_from(id)] { runner.fail_request(req_id, message); });
           })
      .def("truncate",
           [](R& runner, py::handle id, py::handle output_len) {
             released(runner,
                      [&, req_id = req_id_from(id), length = int32_from(output_len, "output_len")] {
                        runner.truncate(req_id, length);
                      });
           })
      .def("score_prompt",
           [](R& runner, py::handle id, py::handle logits, py::handle start) {
             const auto rows = logits_for(runner, logits);
             released(runner, [&, req_id = req_id_from(id), first = int32_from(start, "start")] {
               runner.score_prompt(req_id, rows.view, first);
             });
           })
      .def("output_token_ids",
           [](R& runner, py::handle id) {
             return released(
                 runner, [&, req_id = req_id_from(id)] { return runner.output_token_ids(req_id); });
           })
      .def("reserve", [](R& runner) { released(runner, [&] { runner.reserve(); }); })
      .def("seed", [](const R& runner) { return runner.config().seed; })
      .def("seed_of",
           [](const R& runner, py::handle id) {
             const std::string_view req_id = req_id_from(id);
             const py::gil_scoped_release unlocked;
             return runner.seed_of(req_id);
           })
      .def("size", &R::size, no_gil)
      .def("contains", contains<R>)
      .def("memory_bytes", &R::memory_bytes, no_gil)
      .def("scratch_bytes", &R::scratch_bytes, no_gil);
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
  PrepareOptions options;
  const std::size_t entries = req_ids.ids.size();
  if (!logprobs_width.is_none())
    options.logprobs_width = int32_from(logprobs_width, "logprobs_width");
  if (!drafts.is_none() && !is_tensor(drafts)) {
    if (!py::hasattr(drafts, "items"))
      Name{"draft_token_ids", "a dict from request ids to token ids, or a tensor"}.wrong_type(
          drafts);
    options.draft_token_ids.resize(entries);
    by_entry(req_ids, drafts, "draft_token_ids", [&](std::size_t entry, py::handle ids) {
      options.draft_token_ids[entry] = token_ids_from(ids, "draft_token_ids");
    });
  } else if (!drafts.is_none() && num_drafts.is_none()) {
    refuse("draft_token_ids in a tensor need num_drafts, which says how many each request has");
  }
  if (num_drafts.is_none()) return options;
  if (py::hasattr(num_drafts, "items")) {
    options.num_drafts.resize(entries);
    by_entry(req_ids, num_drafts, "num_drafts", [&](std::size_t entry, py::handle count) {
      options.num_drafts[entry] = int32_from(count, "num_drafts");
    });
  } else {
    for (const py::handle count : items_from(num_drafts, {"num_drafts", "a list of integers"})) {
      options.num_drafts.push_back(int32_from(count, "num_drafts"));
    }
    if (options.num_drafts.size() != entries)
      refuse("num_drafts has ", options.num_drafts.size(), " entries, but req_ids has ", entries);
  }
  return options;
}

void bind_runner(py::module_& module) {
  const py::class_<BatchHandle> batch(module, "Batch");
  bind_calls<Runner>(module, "Runner")
      .def(py::init([](const py::dict& options) {
        RunnerConfig config = config_from(options);
        const auto guard = select_device(config.device);
        config.stream = current_stream(config.device);
        return Runner(std::move(config));
      }))
      .def("propose", propose)
      .def("prepare_proposal", prepare_proposal);
  bind_calls<dp::ShardedRunner>(module, "ShardedRunner")
      .def(py::init([](const py::dict& options, std::shared_ptr<dp::Group> group, py::handle layout,
                       py::handle lockstep) {
        const bool in_lockstep = bool_from(lockstep, {"lockstep", "true or false"});
        const std::string layout_name = text_from(layout, {"layout", "a str"});
        RunnerConfig config = config_from(options);
        const auto guard = select_device(config.device);
        group->set_stream(current_stream(config.device));
        const py::gil_scoped_release no_gil;
        return dp::ShardedRunner(std::move(config), std::move(group), dp::parse_layout(layout_name),
                                 in_lockstep);
      }))
      .def("note_refused_call", &dp::ShardedRunner::note_refused_call)
      .def("owner", [](const dp::ShardedRunner& runner, py::handle id) {
        return runner.owner(req_id_from(id));
      });
}

}  // namespace samedraw::python
