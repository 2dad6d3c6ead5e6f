// Outputs and scores, with their arrays as tensors that share their memory.
#include "samedraw/output.h"

#include <pybind11/stl.h>

#include "bindings/module.h"
#include "runner/backend_for.h"
#include "runner/outputs/manifest.h"
#include "sampling/jobs/columns.h"
#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// The array of that name as a tensor, or None if `shape` leaves it out. Empty if `Arrays` has no
// array of that name.
template <class Arrays>
std::optional<py::object> find_array(std::string_view name, const Arrays& arrays,
                                     const TableShape& shape, const Buffer& buffer, Device device) {
  std::optional<py::object> found;
  for_each_column<Arrays>([&](auto column) {
    if constexpr (std::is_arithmetic_v<decltype(column.blank)>) {
      if (name != column.name) return;
      auto* data = arrays.*column.array;
      const std::int64_t size = column.start(shape.end(), 1);
      if (!has_column(shape, column.cells) || (column.flat() && size == 0)) {
        found = py::none();
      } else if (column.cells == RowCells::table_width) {
        found = tensor_over(buffer, data, {size, width_of(arrays)}, device);
      } else {
        found = tensor_over(buffer, data, {size}, device);
      }
    }
  });
  return found;
}

py::object table_array(std::string_view name, const Table& table, const TableShape& shape,
                       const Buffer& buffer, Device device) {
  if (const auto found = find_array(name, table, shape, buffer, device)) return *found;
  refuse("no array is named ", name);
}

py::object output_array(const Output& out, std::string_view name) {
  const Device device = out.backend->device();
  const Buffer buffer = out.backend->original(out.buffer);
  const TableShape entries{std::ssize(out.manifest->entries), out.manifest->max_tokens};
  if (name == "fault") {
    auto* codes = reinterpret_cast<std::int32_t*>(out.outcomes().fault);
    return tensor_over(buffer, codes, {entries.rows}, device);
  }
  if (const auto found = find_array(name, out.outcomes(), entries, buffer, device)) return *found;
  return table_array(name, out.stored_table(), out.manifest->shape, buffer, device);
}

// Where each row starts in one of the flat arrays, and where the last one ends.
std::vector<std::int64_t> offsets(const Output& out, std::int64_t Place::*array) {
  std::vector<std::int64_t> starts = {0};
  for (const Manifest::Entry& entry : out.manifest->entries) {
    for (int row = 1; row <= entry.rows; ++row)
      starts.push_back(entry.place.after(row, entry.report(), out.manifest->vocab_size).*array);
  }
  return starts;
}

py::list req_ids(const Output& out) {
  py::list ids;
  for (const Manifest::Entry& entry : out.manifest->entries)
    ids.append(entry.request ? ReqId(entry.request->id) : ReqId());
  return ids;
}

// Calls `read`, which downloads results. For a GPU it releases the GIL, and `read` also waits for
// any replay of a graph that is queued on torch's current stream.
template <class F>
auto read_on_host(const Output& out, F read) {
  if (out.backend->on_host()) return read(out);
  const WithoutGil scope(out.backend->device());
  return read(out.as_of(scope.stream));
}

// Calls `read`, which queues torch operations on the output's tensors. They run after the step, and
// the memory is not reused until they are done.
py::object read_on_device(const Output& out, const py::function& read) {
  const Device device = out.backend->device();
  if (device.kind == Device::Kind::cpu) return read();
  const auto guard = select_device(device);
  const std::shared_ptr<Backend> reader = backend_beside(*out.backend, current_stream(device));
  if (reader->capturing()) return read();
  out.begin_read(*reader);
  py::object result = read();
  out.end_read(reader->record_event());
  return result;
}

// The output as it is now, or a copy if that is needed to have every top n in the table.
OutputHandle padded(const OutputHandle& handle) {
  const auto out = handle.read();
  if (out->manifest->shape.top == 0) return OutputHandle(*out);
  const Device device = out->backend->device();
  const auto guard = select_device(device);
  return OutputHandle(for_torch(out->padded(current_stream(device))));
}

py::object tolists(const OutputHandle& handle) {
  const Lists lists = read_on_host(*handle.read(), [](const Output& out) { return out.tolists(); });
  return lists_to_python(lists);
}

// The ids as a tensor on the CPU, then the offsets and the flags as lists.
py::tuple kept_lists(const OutputHandle& handle) {
  const auto kept = std::make_shared<KeptLists>(
      read_on_host(*handle.read(), [](const Output& out) { return out.kept_lists(); }));
  std::int32_t* ids = kept->token_ids.data();
  const Buffer owner(kept, reinterpret_cast<std::byte*>(ids));
  return py::make_tuple(tensor_over(owner, ids, {std::ssize(kept->token_ids)}, {}), kept->offsets,
                        kept->overflow);
}

py::bytes save(const Output& out) {
  const Bytes bytes = read_on_host(out, to_bytes);
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

OutputHandle load(std::string_view bytes) { return from_bytes(std::as_bytes(std::span(bytes))); }

// Turns a function of an `Output` into a method of `OutputHandle`.
template <class Result, class... Arguments>
auto reader(Result (*read)(const Output&, Arguments...)) {
  return [read](const OutputHandle& handle, Arguments... arguments) {
    return read(*handle.read(), arguments...);
  };
}

}  // namespace

Output for_torch(Output out) {
  if (const auto allocate = torch_allocator(out.backend->device())) {
    const TrimGuard trim(*out.backend);
    out.move_to(allocate(out.manifest->bytes()));
  }
  return out;
}

void bind_output(py::module_& module) {
  py::class_<OutputHandle>(module, "Output")
      .def(py::init(&load))
      .def("to_bytes", reader(save))
      .def("snapshot", [](const OutputHandle& out) { return OutputHandle(*out.read()); })
      .def("device", [](const OutputHandle& out) { return out.read()->backend->device().name(); })
      .def("req_ids", reader(req_ids))
      .def("array", reader(output_array))
      .def("named_offsets",
           [](const OutputHandle& out) { return offsets(*out.read(), &Place::named); })
      .def("vocab_offsets",
           [](const OutputHandle& out) { return offsets(*out.read(), &Place::vocab); })
      .def("kept_offsets",
           [](const OutputHandle& out) { return offsets(*out.read(), &Place::kept); })
      .def("has_kept_bitmaps",
           [](const OutputHandle& out) { return out.read()->manifest->has_kept_bitmaps(); })
      .def("kept_lists", kept_lists)
      .def("read_on_device", reader(read_on_device))
      .def("padded", padded)
      .def("tolists", tolists);

  module.def("describe_fault", [](std::int32_t code) { return describe_fault(Fault{code}); });

  py::class_<Scores>(module, "Scores")
      .def("array", [](const Scores& scores, std::string_view name) {
        return table_array(name, scores.table(), scores.shape, scores.buffer,
                           scores.backend->device());
      });
}

}  // namespace samedraw::python
