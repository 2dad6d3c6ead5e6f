// Small kernels for the tests beside it, which say what each must give. nvcc chooses the
// instructions, so the engine's reading of them is checked against what CUDA defines.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

using Word = unsigned;
using Wide = unsigned long long;

namespace {

constexpr Word kAll = ~0U;

template <class To, class From>
__device__ To as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
__device__ Wide bits(T value) {
  Wide wide = 0;
  memcpy(&wide, &value, sizeof value);
  return wide;
}

__device__ int thread_number() {
  return (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __noinline__ Wide collatz_steps(Wide n) {
  Wide steps = 0;
  for (; n > 1; ++steps) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  return steps;
}

__device__ __noinline__ Word read_anywhere(const Word* words, Word index) { return words[index]; }

__device__ Wide through_every_space(const Wide* global, Word a, Word b) {
  __shared__ Word shared[64];
  Word local[4] = {a, a + 1, a + 2, a + 3};
  shared[threadIdx.x] = b;
  return read_anywhere(local, b % 4) ^ read_anywhere(shared, threadIdx.x) ^
         read_anywhere(reinterpret_cast<const Word*>(global), 1);
}

__device__ Wide by_jump_table(Word a, Word b) {
  Wide result;
  asm("{ targets: .branchtargets L0, L1, L2; brx.idx %1, targets;"
      "L0: mul.wide.u32 %0, %2, 3; bra.uni done; L1: cvt.u64.u32 %0, %2; bra.uni done;"
      "L2: mov.u64 %0, 7; done: }"
      : "=l"(result)
      : "r"(a % 3), "r"(b));
  return result;
}

// Stores a and b as four matrices whose rows lie in reverse order, and loads them in order.
__device__ Wide through_matrices(Word a, Word b) {
  __shared__ uint4 rows[64];
  const auto row = [&](Word index) {
    return static_cast<Word>(__cvta_generic_to_shared(rows + index));
  };
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   row(threadIdx.x ^ 31)),
               "r"(a), "r"(b), "r"(a + 1), "r"(b + 1)
               : "memory");
  __syncwarp();
  Word got[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(got[0]), "=r"(got[1]), "=r"(got[2]), "=r"(got[3])
               : "r"(row(threadIdx.x))
               : "memory");
  return Wide{rows[threadIdx.x].y} << 32 | (got[0] + 3 * got[3]);
}

__device__ double after_atomic_sum(Wide* cell, double a, double b) {
  *cell = bits(a);
  atomicAdd(reinterpret_cast<double*>(cell), b);
  return *reinterpret_cast<volatile double*>(cell);
}

__constant__ short kTable[4] = {-1, 2, -3, 4};

}  // namespace

// results[i] is an expression of x[i] and y[i], whose low words are a and b.
#define PROBE(name, ...)                                                           \
  extern "C" __global__ void name(const Wide* xs, const Wide* ys, Wide* results) { \
    const int i = thread_number();                                                 \
    [[maybe_unused]] const Wide x = xs[i], y = ys[i];                              \
    [[maybe_unused]] const Word a = x, b = y;                                      \
    results[i] = bits(__VA_ARGS__);                                                \
  }

PROBE(wide_arithmetic, x* y - __umul64hi(x, y) + (x ^ 5) - y)
PROBE(wide_division, x / (y | 1) + a % (b | 1))
PROBE(wide_shifts, (x << b % 64) ^ (x >> b % 61) ^ static_cast<Wide>(as<long long>(x) >> b % 59))
PROBE(wide_order, (x < y) + 2 * (as<long long>(x) >= as<long long>(y)) + 4 * (x == y))
PROBE(any_bit, (a & b & 0x101) != 0 || x < y ? a : ~b)
PROBE(bit_counts, __popc(a) + 64 * __clzll(x) + 8192 * __ffs(b))
PROBE(bit_fields, (a & ((1U << b % 32) - 1)) + (as<int>(b << 20) >> 20))
PROBE(byte_permutation, __byte_perm(a, b, y >> 32))
PROBE(packed_extremes, __vmaxu2(a, b) ^ __vmins2(a, ~b))
PROBE(maximum_and_zero, __vimax_s32_relu(a, b))
PROBE(power_of_two, exp2f(static_cast<float>(as<int>(a) % 100)))
PROBE(double_atomic, after_atomic_sum(results + i, a * 0.5, b))
PROBE(matrices, through_matrices(a, b))
PROBE(float_division, as<float>(a) / as<float>(b))
PROBE(float_root, sqrtf(as<float>(a)))
PROBE(double_division, as<double>(x) / as<double>(y))
PROBE(double_root, sqrt(as<double>(x)))
PROBE(float_maximum, fmaxf(as<float>(a), as<float>(b)))
PROBE(float_floor, floorf(as<float>(a)))
PROBE(float_to_int, __float2int_rn(as<float>(a)))
PROBE(ints_to_float, float(a) + float(short(b)) + float(as<long long>(x)))
PROBE(high_half_to_float, __high2float(as<__half2>(a)))
PROBE(half_maximum, __hmax2_nan(as<__half2>(a), as<__half2>(b)))
PROBE(bfloat_minimum, __hmin2(as<__nv_bfloat162>(a), as<__nv_bfloat162>(b)))
PROBE(half_maximum_of_three,
      __hmax2_nan(__hmax2_nan(as<__half2>(a), as<__half2>(b)), as<__half2>(Word(x >> 32))))
PROBE(bfloat_clamp, __hmax2(as<__nv_bfloat162>(a), as<__nv_bfloat162>(0x3fc0c040U)))
PROBE(half_order,
      __hgt2_mask(as<__half2>(a), as<__half2>(b)) + 2 * __hisnan(as<__nv_bfloat162>(a).y))
PROBE(divergent_call, a % 3 == 0 ? collatz_steps(b % 1000) : 0)
PROBE(address_spaces, through_every_space(xs + i, a, b))
PROBE(jump_table, by_jump_table(a, b))
PROBE(constant_table, kTable[a % 4] + reinterpret_cast<const signed char*>(ys + i)[1])
PROBE(shuffles, __shfl_down_sync(kAll, a, 3) ^ __shfl_up_sync(kAll, b, 2, 8) ^
                    __shfl_sync(kAll, a + b, 5, 16))
PROBE(warp_reductions,
      __reduce_add_sync(kAll, a) ^ __reduce_min_sync(kAll, as<int>(a)) ^ __reduce_max_sync(kAll, b))
PROBE(warp_votes,
      __ballot_sync(kAll, a < b) + __any_sync(kAll, a == b) + 2 * __all_sync(kAll, a != 0))
PROBE(block_votes, __syncthreads_count(a < b) + 256 * (__syncthreads_or(a == b) != 0) +
                       512 * (__syncthreads_and(a != 0) != 0))

// The last block to finish writes the sum and the maximum to results[3] and [4].
extern "C" __global__ void last_block_merges(const Wide* xs, const Wide*, Wide* results) {
  __shared__ Wide sum;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, xs[thread_number()]);
  atomicMax(results + 1, xs[thread_number()]);
  __threadfence();
  __syncthreads();
  if (threadIdx.x != 0) return;
  atomicAdd(results, sum);
  __threadfence();
  const Word last = gridDim.x * gridDim.y - 1;
  if (atomicInc(reinterpret_cast<Word*>(results + 2), last) != last) return;
  results[3] = atomicExch(results, 0);
  results[4] = __ldcg(results + 1);
}

extern "C" __global__ void copy_word(const Word* from, Word* to) { *to = *from; }

extern "C" __global__ void write_shared(Word index) {
  extern __shared__ volatile Word words[];
  words[index] = 1;
}

extern "C" __global__ void some_threads_sync(Word count) {
  if (threadIdx.x < count) __syncthreads();
}

extern "C" __global__ void threads_sync_apart(Word count, volatile Word* out) {
  if (threadIdx.x < count) {
    out[0] = 1;
    __syncthreads();
    out[1] = 1;
  } else {
    out[2] = __syncthreads_count(1);
  }
}

extern "C" __global__ void wait_for_next_block(volatile Word* flag) {
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 1) *flag = 0;
  while (*flag != 0) continue;
}

extern "C" __global__ void trap() { __trap(); }

// Each load needs the last one's result.
extern "C" __global__ void chase(const Word* next, Word steps, Word* end) {
  Word at = 0;
#pragma unroll 1
  for (Word step = 0; step < steps; ++step) at = next[at];
  *end = at;
}

// Keeps the integer pipe full, with 1,024 instructions a warp that need no memory.
extern "C" __global__ void count_on(Word* out, Word a, Word b) {
  Word chains[4] = {threadIdx.x, threadIdx.x + 1, threadIdx.x + 2, threadIdx.x + 3};
#pragma unroll
  for (int i = 0; i < 1024; ++i) chains[i % 4] = __byte_perm(chains[i % 4], a, b);
  *out = chains[0] ^ chains[1] ^ chains[2] ^ chains[3];
}
