// The part of the real CUDA runtime that nvcc's object file calls. With these, the library's own
// launch code runs as it was built, and its launches go to the engine.
#include <cuda_runtime_api.h>

#include <cstdlib>

#include "engine.h"
#include "harness.h"

namespace {

// The mangled name of the kernel that each host function stands for.
std::map<const void*, std::string_view>& kernel_names() {
  static auto* names = new std::map<const void*, std::string_view>;  // filled before main
  return *names;
}

thread_local std::string last_error;

template <class F>
cudaError_t with_kernel(const void* function, F call) {
  try {
    call(sass::find_kernel(kernel_names().at(function)));
    return cudaSuccess;
  } catch (const sass::Fault& fault) {
    last_error = fault.what();
    return cudaErrorLaunchFailure;
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
char __cudaInitModule(void** /*handle*/) { return 1; }

void __cudaRegisterFunction(void** /*handle*/, const char* function, const char* name, ...) {
  kernel_names()[function] = name;
}

// nvcc's stubs for launches written with <<< >>> refer to these. The library has no such launch.
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  std::abort();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  const auto sizes = [](dim3 size) { return std::array{size.x, size.y, size.z}; };
  const sass::Shape shape{sizes(config->gridDim), sizes(config->blockDim), config->dynamicSmemBytes,
                          config->stream};
  return with_kernel(function,
                     [&](const sass::Kernel& kernel) { sass::launch(kernel, shape, arguments); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return with_kernel(function, [&](const sass::Kernel& kernel) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 90;
    attributes->numRegs = static_cast<int>(kernel.listing.registers);
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return with_kernel(function, [&](const sass::Kernel& kernel) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
      throw sass::Fault("an attribute that the engine does not know");
    }
    sass::allow_shared_memory(kernel, value);
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return with_kernel(function, [&](const sass::Kernel& kernel) {
    *blocks = static_cast<int>(sass::resident_blocks(
        {&kernel, {1, 1, 1}, static_cast<unsigned>(threads), shared_bytes, {}}));
  });
}

const char* cudaGetErrorString(cudaError_t /*error*/) { return last_error.c_str(); }

cudaError_t cudaGetLastError() {
  return harness::fault().empty() ? cudaSuccess : cudaErrorLaunchFailure;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
