// The runner, and the sharded one, which has the same calls. Every call releases the GIL, since it
// may wait for another thread's.
#include "samedraw/runner.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "samedraw/dp/sharded_runner.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// A batch of either kind of runner. The other pointer is null.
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
  const WithoutGil scope(runner.config().device);
  if (runner.config().device.kind == Device::Kind::cpu) return work();
  std::unique_lock<std::recursive_mutex> held;
  if constexpr (std::is_same_v<R, Runner>) {
    held = runner.hold_stream(scope.stream);
  } else {
    runner.set_stream(scope.stream);
  }
  return work();
}

// The same for a method whose first argument is a request id.
template <class R, class Method, class... Arguments>
auto about_request(R& runner, Method method, py::handle id, const Arguments&... arguments) {
  const std::string_view req_id = req_id_from(id);
  return released(runner, [&] { return (runner.*method)(req_id, arguments...); });
}

OutputHandle::Writing output_from(py::handle out) {
  return out.is_none() ? nullptr : out.cast<OutputHandle&>().write();
}

// The arguments of a `run`, with the tensors that they point into.
template <class R>
struct RunArguments {
  RunArguments(const R& runner, py::handle given_logits, py::handle grammar_bitmask,
               py::handle draft_token_ids, bool commit, py::handle given_out,
               py::handle batch_processor = py::none())
      : logits(logits_for(runner, given_logits)),
        grammar(ints_from(grammar_bitmask, "grammar_bitmask", runner.config().device, false)),
        drafts(ints_from(draft_token_ids, "draft_token_ids", runner.config().device, true)),
        out(output_from(given_out)),
        options{grammar.view, drafts.view, commit, out.get(),
                batch_processor_from(batch_processor, runner.config().device)} {}

  decltype(logits_for(std::declval<const R&>(), {})) logits;
  Held<IntMatrix> grammar;
  Held<IntMatrix> drafts;
  OutputHandle::Writing out;
  RunOptions options;
  PinnedStorages pinned{logits.tensor, grammar.tensor, drafts.tensor};
};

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
                  [&] { return runner.step(req_ids.ids, run.logits.view, run.options, prepare); });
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
    return runner.run(batch_of(handle, runner), arguments.logits.view, arguments.options);
  });
}

// `ids` is request ids, or a batch from `prepare_proposal`.
OutputHandle propose(Runner& runner, py::handle ids, py::handle logits, py::handle drafts,
                     py::handle grammar_bitmask, py::handle batch_processor) {
  const RunArguments arguments(runner, logits, grammar_bitmask, drafts, false, py::none(),
                               batch_processor);
  const RunOptions& run = arguments.options;
  const ProposeOptions options{run.draft_token_ids, run.grammar_bitmask, run.batch_processor};
  const auto call = [&](const auto& requests) {
    return released(runner,
                    [&] { return runner.propose(requests, arguments.logits.view, options); });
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
    return runner.trace(req_id, arguments.logits.view, arguments.options.grammar_bitmask);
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
           [](R& runner, py::handle id) { about_request(runner, &R::remove_request, id); })
      .def("output_token_ids",
           [](R& runner, py::handle id) { return about_request(runner, &R::output_token_ids, id); })
      .def("fail_request",
           [](R& runner, py::handle id, const std::string& message) {
             about_request(runner, &R::fail_request, id, message);
           })
      .def("truncate",
           [](R& runner, py::handle id, py::handle output_len) {
             about_request(runner, &R::truncate, id, int32_from(output_len, "output_len"));
           })
      .def("score_prompt",
           [](R& runner, py::handle id, py::handle logits, py::handle start) {
             const auto rows = logits_for(runner, logits);
             about_request(runner, &R::score_prompt, id, rows.view, int32_from(start, "start"));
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
        const WithoutGil scope(config.device);
        group->set_stream(scope.stream);
        return dp::ShardedRunner(std::move(config), std::move(group), dp::parse_layout(layout_name),
                                 in_lockstep);
      }))
      .def("note_refused_call", &dp::ShardedRunner::note_refused_call)
      .def("owner", [](const dp::ShardedRunner& runner, py::handle id) {
        return runner.owner(req_id_from(id));
      });
}

}  // namespace samedraw::python
