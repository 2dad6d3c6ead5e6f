// What the harness tests share.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <vector>

#include "harness.h"

namespace harness {

class HarnessTest : public testing::Test {
 protected:
  void SetUp() override { reset(); }
  void TearDown() override { reset(); }
};

// Runs each test with blocks, warps and lanes in every order.
class OrderedTest : public HarnessTest, public testing::WithParamInterface<Order> {
 protected:
  void SetUp() override {
    reset();
    settings().order = GetParam();
  }
};

inline auto all_orders() {
  return testing::Values(Order::kForward, Order::kReversed, Order::kShuffled);
}

inline std::string order_name(const testing::TestParamInfo<Order>& info) {
  if (info.param == Order::kShuffled) return "Shuffled";
  return info.param == Order::kForward ? "Forward" : "Reversed";
}

struct Shape {
  unsigned blocks = 1;
  unsigned threads = 64;
  std::size_t shared_bytes = 1024;
  cudaStream_t stream = nullptr;
};

template <class Body>
void call(Body body) {
  body();
}

// Queues `body` as a kernel.
template <class Body>
cudaError_t start(const Shape& shape, Body body) {
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                                  shape.stream, nullptr,       0};
  return cudaLaunchKernelEx(&config, call<Body>, body);
}

// Runs `body` as a kernel, to its end.
template <class Body>
cudaError_t run(const Shape& shape, Body body) {
  const cudaError_t error = start(shape, body);
  return error != cudaSuccess ? error : cudaDeviceSynchronize();
}

}  // namespace harness
