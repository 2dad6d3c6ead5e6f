#include "sampling/device/backend.h"

#include <atomic>
#include <charconv>

#include "sampling/device/test_hook.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {
std::atomic<BackendFactory> backend_factory = nullptr;
}

Device Device::parse(std::string_view name) {
  if (name == "cpu") return {};
  if (name == "cuda") return {Kind::cuda, 0};
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + kPrefix.size(), end, index).ptr == end && index >= 0)
      return {Kind::cuda, index};
  }
  refuse("device must be 'cpu', 'cuda' or 'cuda:N', got '", name, "'");
}

std::string Device::name() const { return kind == Kind::cpu ? "cpu" : concat("cuda:", index); }

void Backend::reserve_most(int vocab_size) { reserve(ScratchNeeds::most(vocab_size)); }

void samedraw_set_backend_factory(BackendFactory factory) { backend_factory = factory; }

std::shared_ptr<Backend> make_backend(Device device, ThreadPool threads) {
  if (const BackendFactory factory = backend_factory) return factory(device);
  if (device.kind == Device::Kind::cuda) return make_cuda_backend(device.index);
  return make_cpu_backend(std::move(threads));
}

Buffer on_host(Backend& backend, const Buffer& buffer, std::size_t bytes, const Event& ready) {
  if (backend.on_host()) return buffer;
  Buffer copy = make_cpu_backend()->allocate(bytes);
  if (bytes > 0) backend.download_as_of(ready, copy.get(), buffer.get(), bytes);
  return copy;
}

}  // namespace samedraw
