// SamplingParams to and from Python, field by field from the table in samedraw/params.h.
#include "samedraw/params.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

void read(py::handle value, Name name, double& out) { out = float_from(value, name); }
void read(py::handle value, Name name, Int& out) { out = int_from(value, name); }
void read(py::handle value, Name name, bool& out) { out = bool_from(value, name); }
void read(py::handle value, Name name, Seed& out) { out = seed_from(value, name); }
void read(py::handle value, Name name, TokenIds& out) { out = token_ids_from(value, name); }

void read(py::handle value, Name name, TokenLists& out) { out = token_lists_from(value, name); }

// A list of lists, or a matrix, has ids for each position. Any other list is for all of them.
void read(py::handle value, Name name, PromptTokenIds& out) {
  const auto dimensions = [](py::handle object) { return py::getattr(object, "ndim", py::none()); };
  const bool is_array = !dimensions(value).is_none();
  const py::object items =
      is_array ? py::reinterpret_borrow<py::object>(value) : items_from(value, name);
  bool nested = dimensions(value).equal(py::int_(2));
  if (!is_array && py::len(items) > 0) {
    const py::object first = items[py::int_(0)];
    nested =
        first.is_none() || (py::hasattr(first, "__len__") && !dimensions(first).equal(py::int_(0)));
  }
  nested ? read(items, name, out.by_place) : read(items, name, out.everywhere);
}

void read(py::handle value, Name name, LogitBias& out) {
  for_each_item(value, name, [&](py::handle id, py::handle bias) {
    out[token_id_from(id, name)] = float_from(bias, name);
  });
}

void read(py::handle value, Name name, LogprobsMode& out) {
  out = parse_logprobs_mode(choice_from(value, name));
}

void read(py::handle value, Name name, FilterOrder& out) {
  if (PyUnicode_Check(value.ptr())) {
    out = filter_preset(choice_from(value, name));
    return;
  }
  for (const py::handle stage : items_from(value, name))
    out.push_back(parse_filter(choice_from(stage, name)));
}

constexpr std::array<std::pair<const char*, Int RepetitionDetection::*>, 3> kRepetitionFields = {{
    {"min_pattern_size", &RepetitionDetection::min_pattern_size},
    {"max_pattern_size", &RepetitionDetection::max_pattern_size},
    {"min_count", &RepetitionDetection::min_count},
}};
constexpr const char* kEndThinking = "end_thinking";

// From a dict, or from an object with the three numbers as attributes.
void read(py::handle value, Name name, RepetitionDetection& out) {
  const bool is_dict = PyDict_Check(value.ptr());
  std::size_t found = 0;
  for (const auto& [key, member] : kRepetitionFields) {
    if (is_dict ? !value.contains(key) : !py::hasattr(value, key)) continue;
    out.*member = int_from(is_dict ? py::object(value[key]) : value.attr(key), name);
    ++found;
  }
  const bool has_flag = is_dict ? value.contains(kEndThinking) : py::hasattr(value, kEndThinking);
  if (has_flag) {
    out.end_thinking =
        bool_from(is_dict ? py::object(value[kEndThinking]) : value.attr(kEndThinking),
                  {name.name, "a dict whose end_thinking is true or false"});
  }
  if (found != (is_dict ? py::len(value) - (has_flag ? 1 : 0) : kRepetitionFields.size())) {
    const Name keys{name.name,
                    "a dict of min_pattern_size, max_pattern_size, min_count and end_thinking"};
    is_dict ? keys.wrong_value(value) : keys.wrong_type(value);
  }
}

void read(py::handle value, Name name, LengthPenalty& out) {
  const py::tuple pair = items_from(value, name);
  if (pair.size() != 2) name.wrong_value(value);
  out = {int_from(pair[0], name), float_from(pair[1], name)};
}

void read(py::handle value, Name name, ThinkingParams& out) {
  for_each_item(value, name, [&](py::handle keyword, py::handle given) {
    const std::string key = choice_from(keyword, name);
    bool known = false;
    for_each_thinking_field([&](const char* field, auto member) {
      if (key != field) return;
      known = true;
      if (!given.is_none()) read(given, {field}, (out.*member).emplace());
    });
    if (!known) {
      name.refuse_value(concat("thinking_params cannot have ", brief(keyword), ": it must be ",
                               describe_allowed(name.name)));
    }
  });
}

void read(py::handle value, Name name, std::vector<LogitsProcessor>& out) {
  for (const py::handle callable : items_from(value, name)) {
    if (PyCallable_Check(callable.ptr()) == 0) name.wrong_type(callable);
    out.push_back(processor_from(callable));
  }
}

template <class T>
void read(py::handle value, Name name, std::optional<T>& out) {
  read(value, name, out.emplace());
}

// An empty list or map is None.
template <class T>
py::object write(const T& value) {
  if constexpr (requires { value.empty(); }) {
    if (value.empty()) return py::none();
  }
  return py::cast(value);
}

py::object write(Seed seed) { return seed == -1 ? py::none() : seed_to_python(seed); }
py::object write(LogprobsMode mode) { return py::cast(kLogprobsModeNames[static_cast<int>(mode)]); }
// The Python class keeps the callables themselves.
py::object write(const std::vector<LogitsProcessor>& /*processors*/) { return py::none(); }

py::object write(const PromptTokenIds& named) {
  return named.by_place.empty() ? write(named.everywhere) : write(named.by_place);
}

py::object write(const FilterOrder& order) {
  std::vector<std::string_view> names;
  for (const Stage stage : order) names.push_back(kStageNames[static_cast<int>(stage)]);
  return write(names);
}

py::object write(const RepetitionDetection& rule) {
  py::dict fields;
  for (const auto& [key, member] : kRepetitionFields) fields[key] = rule.*member;
  if (rule.end_thinking) fields[kEndThinking] = true;
  return fields;
}

py::object write(const LengthPenalty& penalty) {
  return py::make_tuple(penalty.start, penalty.factor);
}

py::object write(const ThinkingParams& given) {
  py::dict fields;
  for_each_thinking_field([&](const char* name, auto member) {
    if (const auto& value = given.*member) {
      const py::object written = write(*value);
      fields[name] = written.is_none() ? py::list() : written;  // an empty filter_order
    }
  });
  return fields;
}

template <class T>
py::object write(const std::optional<T>& value) {
  return value ? write(*value) : py::none();
}

// The name by which samedraw.fields knows each type.
const char* kind(double /*type*/) { return "float"; }
const char* kind(Int /*type*/) { return "int"; }
const char* kind(Seed /*type*/) { return "int"; }
const char* kind(bool /*type*/) { return "bool"; }
const char* kind(const TokenIds& /*type*/) { return "token_ids"; }
const char* kind(const TokenLists& /*type*/) { return "token_lists"; }
const char* kind(const PromptTokenIds& /*type*/) { return "prompt_ids"; }
const char* kind(const LogitBias& /*type*/) { return "logit_bias"; }
const char* kind(LogprobsMode /*type*/) { return "logprobs_mode"; }
const char* kind(const FilterOrder& /*type*/) { return "filter_order"; }
const char* kind(const RepetitionDetection& /*type*/) { return "repetition_detection"; }
const char* kind(const LengthPenalty& /*type*/) { return "length_penalty"; }
const char* kind(const ThinkingParams& /*type*/) { return "thinking_params"; }
const char* kind(const std::vector<LogitsProcessor>& /*type*/) { return "callables"; }

template <class T>
const char* kind(const std::optional<T>& /*type*/) {
  return kind(T{});
}

// Reads and writes one field of the table, which Python names at run time.
struct Access {
  std::function<void(py::handle, SamplingParams&)> read;
  std::function<py::object(const SamplingParams&)> write;
};

const Access& access(const std::string& field_name) {
  static const auto by_name = [] {
    std::unordered_map<std::string, Access> all;
    for_each_field([&](const Field& field, auto member) {
      const Name name{.name = field.name, .secret = std::string_view(field.name) == "watermark"};
      all[field.name] = {
          [=](py::handle value, SamplingParams& params) { read(value, name, params.*member); },
          [=](const SamplingParams& params) { return write(params.*member); }};
    });
    return all;
  }();
  return by_name.at(field_name);
}

py::object read_params(const py::dict& fields) {
  SamplingParams params;
  for (const auto& [name, value] : fields) access(name.cast<std::string>()).read(value, params);
  params.validate();
  py::object self = py::cast(std::move(params));
  give_processors(self.cast<SamplingParams&>(), self);
  return self;
}

// Why `read` refused a value, if it did.
template <class F>
std::optional<std::string> refusal_of(F read) {
  try {
    read();
    return {};
  } catch (const std::invalid_argument& error) {
    return error.what();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) throw;
    return text_from(py::str(error.value()), {"a message"});
  }
}

}  // namespace

std::vector<SamplingParams> params_from_columns(const py::dict& columns, const py::list& own,
                                                std::map<int, std::string>& failed_rows) {
  struct Column {
    py::handle name;
    const Access* field;
    py::list values;
  };
  std::vector<Column> table;
  for (const auto& [name, values] : columns)
    table.push_back({name, &access(name.cast<std::string>()), values.cast<py::list>()});

  std::vector<SamplingParams> all(own.size());
  for (std::size_t row = 0; row < all.size(); ++row) {
    SamplingParams& params = all[row];
    const py::dict fields = own[row];
    const auto set = [&](const Access& field, const py::object& value) {
      if (!value.is_none()) field.read(value, params);
    };
    const auto refusal = refusal_of([&] {
      for (const auto& [name, value] : fields)
        set(access(name.cast<std::string>()), py::reinterpret_borrow<py::object>(value));
      for (const auto& [name, field, values] : table) {
        if (fields.empty() || !fields.contains(name)) set(*field, values[row]);
      }
      params.validate();
    });
    if (!refusal) continue;
    failed_rows[static_cast<int>(row)] = *refusal;
    params = {};
    const auto keep_logprobs = [&] {
      if (fields.contains("logprobs")) {
        set(access("logprobs"), fields["logprobs"]);
      } else if (columns.contains("logprobs")) {
        set(access("logprobs"), py::list(columns["logprobs"])[row]);
      }
      params.validate();
    };
    if (refusal_of(keep_logprobs)) params = {};  // That may be the bad value.
  }
  return all;
}

void bind_params(py::module_& module) {
  py::class_<SamplingParams>(module, "Params", owns_processors())
      .def_static("read", read_params)
      .def("get", [](const SamplingParams& params,
                     const std::string& name) { return access(name).write(params); })
      .def_readwrite("completion_index", &SamplingParams::completion_index)
      .def("seed_for_completion", [](const SamplingParams& params, py::handle index) {
        return write(params.for_completion(int32_from(index, "index")).seed);
      });

  py::list fields;
  const SamplingParams defaults;
  for_each_field([&](const Field& field, auto member) {
    fields.append(py::make_tuple(field.name, kind(defaults.*member), write(defaults.*member),
                                 describe_allowed(field.name), field.help));
  });
  module.attr("fields") = fields;
  module.attr("logprobs_modes") = kLogprobsModeNames;
  module.attr("filters") = std::vector(kStageNames.begin() + kFirstFilter, kStageNames.end());
}

}  // namespace samedraw::python
