#include "bindings/torch/libtorch.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <utility>

#include "sampling/support/refuse.h"

namespace samedraw::python {
namespace {

// One of libtorch's stable C functions, which all return 0 on success.
template <class... Arguments>
class Function {
 public:
  Function(void* library, const char* name)
      : name_(name), call_(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
    if (call_ == nullptr) throw py::import_error(concat("this torch lacks ", name));
  }

  [[nodiscard]] bool succeeds(Arguments... arguments) const { return call_(arguments...) == 0; }
  void operator()(Arguments... arguments) const {
    if (!succeeds(arguments...)) throw std::runtime_error(concat(name_, " failed"));
  }

 private:
  const char* name_;
  int (*call_)(Arguments...);
};

using Handle = void*;
using Sizes = const std::int64_t*;
using Task = void (*)(std::int64_t begin, std::int64_t end, void* context);
using Kernel = void (*)(std::uint64_t* stack, std::uint64_t inputs, std::uint64_t outputs);

struct CudaFunctions {
  void* library;
  Function<int, void**> current_stream{library, "aoti_torch_get_current_cuda_stream"};
  Function<int, Handle*> new_guard{library, "aoti_torch_create_cuda_guard"};
  Function<Handle> delete_guard{library, "aoti_torch_delete_cuda_guard"};
};

struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  const DLPackExchangeAPI* exchange = py::capsule(tensor_type.attr("__dlpack_c_exchange_api__"));
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  std::optional<CudaFunctions> cuda;

  Function<std::uint32_t*> num_threads{library, "torch_get_num_threads"};
  Function<std::int64_t, std::int64_t, std::int64_t, Task, void*> parallel_for{
      library, "torch_parallel_for"};
  Function<std::int64_t, Sizes, Sizes, int, int, int, Handle*> empty{library,
                                                                     "aoti_torch_empty_strided"};
  Function<Handle, void**> data_of{library, "aoti_torch_get_data_ptr"};
  Function<Handle, std::int64_t, Sizes, Sizes, std::int64_t, Handle*> view{
      library, "aoti_torch__reinterpret_tensor"};
  Function<Handle> delete_tensor{library, "aoti_torch_delete_tensor_object"};

  [[nodiscard]] int constant(const char* name) const {
    return reinterpret_cast<int (*)()>(dlsym(library, name))();
  }
  int int32 = constant("aoti_torch_dtype_int32");
  int cpu = constant("aoti_torch_device_type_cpu");
  int gpu = constant("aoti_torch_device_type_cuda");
};

// Never destroyed, since buffers may be dropped while the process exits.
const Torch* torch = nullptr;

// The deleter of `torch_memory`.
struct TensorOwner {
  Handle words;
  void operator()(std::byte* /*data*/) const { std::ignore = torch->delete_tensor.succeeds(words); }
};

// The stable ABI can give Python a tensor only as an operator's result. So `tensor_over` leaves the
// tensor here, and calls the operator samedraw::_next_result, which returns it.
thread_local Handle next_result = nullptr;

Handle new_words(Device device, std::int64_t count) {
  const bool on_cpu = device.kind == Device::Kind::cpu;
  const std::int64_t stride = 1;
  Handle words = nullptr;
  if (!torch->empty.succeeds(1, &count, &stride, torch->int32, on_cpu ? torch->cpu : torch->gpu,
                             on_cpu ? -1 : device.index, &words)) {
    throw std::runtime_error(
        concat("out of memory: torch could not allocate ", 4 * count, " bytes on ", device.name()));
  }
  return words;
}

void define_next_result() {
  const Kernel kernel = [](std::uint64_t* stack, std::uint64_t, std::uint64_t) {
    Handle result = std::exchange(next_result, nullptr);
    stack[0] = reinterpret_cast<std::uintptr_t>(result != nullptr ? result : new_words({}, 0));
  };
  using Text = const char*;
  void* from = torch->library;
  Handle schemas = nullptr;
  Handle kernels = nullptr;
  Function<Text, Text, std::uint32_t, Handle*>(from, "aoti_torch_library_init_fragment")(
      "samedraw", "libtorch.cpp", __LINE__, &schemas);
  Function<Handle, Text>(from, "aoti_torch_library_def")(schemas, "_next_result() -> Tensor");
  Function<Text, Text, Text, std::uint32_t, Handle*>(from, "aoti_torch_library_init_impl")(
      "samedraw", "CompositeExplicitAutograd", "libtorch.cpp", __LINE__, &kernels);
  Function<Handle, Text, Kernel>(from, "aoti_torch_library_impl")(kernels, "_next_result", kernel);
}

// A tensor that DLPack lends to torch.
struct Loan {
  Buffer buffer;
  std::array<std::int64_t, 2> shape;
  std::array<std::int64_t, 2> strides;
  DLManagedTensorVersioned managed{};
};

// Asks torch.cuda, and not torch's device guard: after FakeTensorMode that pretends to have a GPU.
bool has_gpu(Device device) {
  static std::atomic<int> count = 0;
  if (device.kind == Device::Kind::cpu || !torch->cuda) return false;
  if (device.index < count) return true;
  const py::gil_scoped_acquire gil;
  count = torch->module.attr("cuda").attr("device_count")().cast<int>();
  return device.index < count;
}

}  // namespace

void load_torch() {
  auto loaded = std::make_unique<Torch>();
  while (loaded->exchange != nullptr && loaded->exchange->header.version.major != 1)
    loaded->exchange = reinterpret_cast<DLPackExchangeAPI*>(loaded->exchange->header.prev_api);
  if (loaded->exchange == nullptr) throw py::import_error("this torch lacks DLPack 1");
  if (void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD))
    loaded->cuda = CudaFunctions{library};
  torch = loaded.release();
  define_next_result();
}

py::handle tensor_type() { return torch->tensor_type; }

DLTensor describe(py::handle tensor) {
  DLTensor found{};
  if (torch->exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &found) != 0)
    throw py::error_already_set();
  found.data = static_cast<std::byte*>(found.data) + std::exchange(found.byte_offset, 0);
  return found;
}

py::object tensor_over(const Buffer& buffer, void* data, DLDataType type,
                       std::span<const std::int64_t> shape, Device device) {
  const std::array<std::int64_t, 2> strides = {shape.size() == 2 ? shape[1] : 1, 1};
  const auto* owner = std::get_deleter<TensorOwner>(buffer);
  // Over torch's own memory the result is a view, which shares the storage. Other memory is lent.
  if (owner != nullptr && shape[0] * strides[0] > 0) {
    void* start = nullptr;
    torch->data_of(owner->words, &start);
    const py::object take = py::module_::import("samedraw._tensors").attr("next_result");
    torch->view(owner->words, std::ssize(shape), shape.data(), strides.data(),
                static_cast<std::int32_t*>(data) - static_cast<std::int32_t*>(start), &next_result);
    return take(type == kFloat32);
  }
  auto* loan = new Loan{buffer, {shape.front(), shape.back()}, strides};
  const bool on_cpu = device.kind == Device::Kind::cpu;
  loan->managed = {
      .version = {1, 0},
      .manager_ctx = loan,
      .deleter = [](auto* self) { delete static_cast<Loan*>(self->manager_ctx); },
      .flags = 0,
      .dl_tensor = {.data = data,
                    .device = on_cpu ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device.index},
                    .ndim = static_cast<int>(shape.size()),
                    .dtype = type,
                    .shape = loan->shape.data(),
                    .strides = loan->strides.data(),
                    .byte_offset = 0}};
  void* tensor = nullptr;
  if (torch->exchange->managed_tensor_to_py_object_no_sync(&loan->managed, &tensor) != 0)
    throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

Buffer torch_memory(Device device, std::size_t bytes) {
  const TensorOwner owner{new_words(device, static_cast<std::int64_t>((bytes + 3) / 4))};
  void* data = nullptr;
  const bool has_data = torch->data_of.succeeds(owner.words, &data) && data != nullptr;
  Buffer buffer(static_cast<std::byte*>(data), owner);
  if (!has_data && bytes > 0)
    throw std::runtime_error("torch gave a tensor with no memory, as it does in FakeTensorMode");
  return buffer;
}

ThreadPool torch_threads() {
  return {[] {
            std::uint32_t count = 1;
            torch->num_threads(&count);
            return static_cast<int>(count);
          },
          [](int n, const std::function<void(int)>& work) {
            const Task run = [](std::int64_t begin, std::int64_t end, void* context) {
              for (; begin < end; ++begin)
                (**static_cast<const std::function<void(int)>**>(context))(static_cast<int>(begin));
            };
            const auto* context = &work;
            torch->parallel_for(0, n, 1, run, static_cast<void*>(&context));
          }};
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (has_gpu(device)) torch->cuda->current_stream(device.index, &stream);
  return stream;
}

std::shared_ptr<void> select_device(Device device) {
  if (!has_gpu(device)) return nullptr;  // The backend says why it is not there.
  Handle guard = nullptr;
  torch->cuda->new_guard(device.index, &guard);
  return {guard, [](Handle old) { std::ignore = torch->cuda->delete_guard.succeeds(old); }};
}

}  // namespace samedraw::python
