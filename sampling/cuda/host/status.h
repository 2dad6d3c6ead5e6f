// Checked calls to the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace samedraw::cuda {

// `action` completes "CUDA could not ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the caller's own checks do not find it again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Makes a device the current one for a scope. It puts back the thread's context and not its device:
// a thread that has never used CUDA has no context, and selecting device 0 would open one there.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    int current = -1;
    if (driver().get_context(&previous_) == 0 && previous_ != nullptr)
      check(cudaGetDevice(&current), "find the current device");
    switched_ = current != device;
    if (switched_) check(cudaSetDevice(device), "select the device");
  }
  ~DeviceScope() {
    if (switched_) driver().set_context(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  // cuCtxGetCurrent and cuCtxSetCurrent, which the runtime does not wrap. They return 0 on success.
  struct Driver {
    int (*get_context)(void** context);
    int (*set_context)(void* context);
  };

  template <class Function>
  static Function from_driver(const char* name) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
          "reach the driver");
#else
    check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "reach the driver");
#endif
    if (function == nullptr) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
    return reinterpret_cast<Function>(function);
  }

  static const Driver& driver() {
    static const Driver calls{from_driver<decltype(Driver::get_context)>("cuCtxGetCurrent"),
                              from_driver<decltype(Driver::set_context)>("cuCtxSetCurrent")};
    return calls;
  }

  void* previous_ = nullptr;
  bool switched_ = false;
};

// While any stream is being captured, CUDA by default lets no thread allocate or wait, even for
// other streams. This lifts that for calls that are known not to involve the capture.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCaptureScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace samedraw::cuda
