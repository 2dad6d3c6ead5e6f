// Runs one kernel under ThreadSanitizer: `planted_race NAME` has a synchronisation left out, and
// `planted_race NAME mended` has it in place. The first must be reported, and the second must not.
#include <cuda_runtime.h>

#include <array>
#include <cstdio>
#include <map>
#include <string>

namespace {

std::array<unsigned, 128> results;
unsigned total;

volatile unsigned* words() { return reinterpret_cast<unsigned*>(block_memory); }
unsigned& result() { return results[blockIdx.x * blockDim.x + threadIdx.x]; }

void read_after_write(bool mended) {
  words()[threadIdx.x] = 1;
  if (mended) __syncthreads();
  result() = words()[threadIdx.x ^ 32];
}

void write_after_read(bool mended) {
  words()[threadIdx.x] = 1;
  __syncthreads();
  result() = words()[threadIdx.x ^ 32];
  if (mended) __syncthreads();
  words()[threadIdx.x] = 1;
  __syncthreads();
}

void shuffle_as_fence(bool mended) {
  words()[threadIdx.x] = 1;
  __shfl_sync(~0U, 0, 0);
  if (mended) __syncwarp();
  result() = words()[threadIdx.x ^ 1];
}

void warp_fence_across_warps(bool mended) {
  words()[threadIdx.x] = 1;
  __syncwarp();
  if (mended) __syncthreads();
  result() = words()[threadIdx.x ^ 32];
}

void plain_increment(bool mended) {
  if (blockIdx.x != 0) return;
  if (mended) atomicAdd(&total, 1);
  if (!mended) ++total;
}

void between_blocks(bool mended) {
  if (threadIdx.x != 0) return;
  if (mended) atomicAdd(&total, 1);
  if (!mended) ++total;
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)(bool)> kernels = {
      {"read_after_write", read_after_write}, {"write_after_read", write_after_read},
      {"shuffle_as_fence", shuffle_as_fence}, {"warp_fence_across_warps", warp_fence_across_warps},
      {"plain_increment", plain_increment},   {"between_blocks", between_blocks},
  };
  if (argc < 2 || !kernels.contains(argv[1])) {
    std::fputs("usage: planted_race NAME [mended]\n", stderr);
    return 2;
  }
  const cudaLaunchConfig_t config{2, 64, 256, nullptr, nullptr, 0};
  for (int launch = 0; launch < 2; ++launch) {
    cudaLaunchKernelEx(&config, kernels.at(argv[1]), argc > 2);
  }
  return cudaDeviceSynchronize() == cudaSuccess ? 0 : 1;
}
