// This file and fiber.cpp are built without ThreadSanitizer, which must see only the kernel's own
// accesses and the edges that barriers make. So code that runs on a fiber here keeps to plain
// arrays: the linker may pick an instrumented copy of any library template.
#include "scheduler.h"

#include <cstdio>
#include <numeric>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)
uint4 block_memory[];

// NOLINTBEGIN(modernize-avoid-c-arrays,cppcoreguidelines-avoid-c-arrays)
namespace harness {
namespace {

constexpr unsigned kLanes = 32;
constexpr std::size_t kSharedWords = kMaxSharedBytes / 8;
constexpr std::size_t kCanaryWords = 128;
constexpr std::uint64_t kPoisonWord = 0x0101010101010101U * kPoison;

enum class Stop { kWarp, kBarrier, kExit };

struct Wait {
  Stop stop;
  Site site;
  std::uint64_t call_path = 0;
};

// Under ThreadSanitizer blocks take turns between two pools that never synchronise with each other,
// so that races between neighbouring blocks are seen too.
struct Pool {
  Fiber* fibers[kMaxThreads];
  alignas(16) std::uint64_t shared[kSharedWords + kCanaryWords];
  // Tokens come in pairs that alternate. With one, a thread that leaves a barrier late would
  // acquire what faster threads have released at the next.
  std::uint64_t barrier_tokens[2];
  std::uint64_t warp_tokens[kMaxThreads / kLanes][2];
  std::uint64_t exit_tokens[2];
  unsigned blocks_run;
};

Pool pools[2];
Pool* pool;
Fiber* host;
Grid grid;
std::uint64_t launch_token;
std::int64_t barriers;
int counted_so_far, counted_at_last_barrier;
char message[512];
bool failed;

unsigned turns[kMaxThreads];  // thread ids in running order, a warp's lanes together
unsigned turn;
unsigned warp_syncs[kMaxThreads / kLanes];
Wait warp_wait, block_wait;
std::uint64_t values[kLanes], results[kLanes];
unsigned sources[kLanes];
std::uint64_t random_state = 1;

unsigned random_below(unsigned bound) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return static_cast<unsigned>((random_state >> 33) % bound);
}

void permute(unsigned* order, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    order[i] = grid.order == Order::kReversed ? count - 1 - i : i;
    if (grid.order != Order::kShuffled) continue;
    const unsigned other = random_below(i + 1);
    order[i] = order[other];
    order[other] = i;
  }
}

void deal_turns() {
  unsigned warps[kMaxThreads / kLanes] = {};
  unsigned lanes[kLanes] = {};
  permute(warps, grid.threads / kLanes);
  permute(lanes, kLanes);
  for (unsigned i = 0; i < grid.threads; ++i) {
    turns[i] = warps[i / kLanes] * kLanes + lanes[i % kLanes];
  }
}

void give_turn(unsigned next) {
  Fiber* self = pool->fibers[threadIdx.x];
  turn = next;
  if (turns[next] == threadIdx.x) return;
  threadIdx.x = turns[next];
  self->switch_to(*pool->fibers[threadIdx.x]);
}

[[noreturn]] void abandon() {
  failed = true;
  pool->fibers[threadIdx.x]->switch_to(*host);
  __builtin_unreachable();
}

// A hash of the return addresses on this fiber's stack, which tells apart the callers of a helper
// that holds a barrier. It needs the compiler options of `compile_as_kernels` in CMakeLists.txt.
[[gnu::always_inline]] inline std::uint64_t call_path() {
  if (!kComparesCallPaths) return 0;
  struct Frame {
    const Frame* caller;  // null in `thread_main`
    std::uintptr_t return_address;
  };
  std::uint64_t hash = 0;
  for (const auto* frame = static_cast<const Frame*>(__builtin_frame_address(0));
       frame->caller != nullptr; frame = frame->caller) {
    // AArch64 may sign an address in its high bits, differently on each stack.
    hash = hash * 1000003 + static_cast<std::uint32_t>(frame->return_address);
  }
  return hash;
}

void require_same(const Wait& first, const Wait& mine) {
  if (first.stop == mine.stop && first.site.line == mine.site.line) {
    if (first.call_path == mine.call_path) return;
    trap("threads reach a barrier through different calls", mine.site);
  }
  std::snprintf(
      message, sizeof message,
      "not all threads reach the same barrier or warp operation: thread %u of block %u is "
      "at %s:%d, and another at %s:%d",
      threadIdx.x, blockIdx.x, mine.site.file, mine.site.line, first.site.file, first.site.line);
  abandon();
}

void arrive(const Wait& wait) {
  if (turn % kLanes != 0) return require_same(warp_wait, wait);
  warp_wait = wait;
  if (wait.stop == Stop::kWarp) return;
  if (turn != 0) return require_same(block_wait, wait);
  block_wait = wait;
}

void combine(WarpOp op) {
  std::uint64_t all = op == WarpOp::kMin ? ~std::uint64_t{0} : 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    const std::uint64_t value = values[lane];
    if (op == WarpOp::kBallot) all |= value << lane;
    if (op == WarpOp::kAdd) all += value;
    if (op == WarpOp::kMin && value < all) all = value;
    if (op == WarpOp::kMax && value > all) all = value;
  }
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    results[lane] = op == WarpOp::kShuffle ? values[sources[lane]] : all;
  }
}

[[noreturn]] void thread_main() {
  Fiber::entered();
  for (;;) {
    acquire(&launch_token);
    acquire(&pool->exit_tokens[(pool->blocks_run + 1) % 2]);
    grid.thread(grid.context);
    release(&pool->exit_tokens[pool->blocks_run % 2]);
    arrive({Stop::kExit, {"the kernel's end", 0}});
    if (turn + 1 < grid.threads) {
      give_turn(turn + 1);
    } else {
      pool->fibers[threadIdx.x]->switch_to(*host);
    }
  }
}

void run_block() {
  volatile std::uint64_t* shared = pool->shared;  // volatile keeps this from becoming memset
  const std::size_t words = (grid.shared_bytes + 7) / 8;
  for (std::size_t i = 0; i < words + kCanaryWords; ++i) shared[i] = kPoisonWord;
  harness_block_memory = reinterpret_cast<uint4(*)[]>(pool->shared);
  deal_turns();
  turn = 0;
  threadIdx = dim3(turns[0], 0, 0);
  host->switch_to(*pool->fibers[threadIdx.x]);
  ++pool->blocks_run;
  for (std::size_t i = words; i < words + kCanaryWords && !failed; ++i) {
    failed = shared[i] != kPoisonWord;
    if (failed) std::snprintf(message, sizeof message, "a write past the end of shared memory");
  }
}

void run_blocks(unsigned pool_count) {
  const std::uint64_t count = std::uint64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z;
  std::uint64_t stride = grid.order == Order::kReversed ? count - 1 : 1;
  std::uint64_t block = grid.order == Order::kReversed ? count - 1 : 0;
  if (grid.order == Order::kShuffled) {
    block = random_below(1U << 30) % count;
    for (stride = random_below(1U << 30); std::gcd(stride, count) != 1;) ++stride;
  }
  for (std::uint64_t i = 0; i < count && !failed; ++i, block = (block + stride) % count) {
    blockIdx = dim3(static_cast<unsigned>(block % grid.blocks.x),
                    static_cast<unsigned>(block / grid.blocks.x % grid.blocks.y),
                    static_cast<unsigned>(block / grid.blocks.x / grid.blocks.y));
    pool = &pools[i % pool_count];
    run_block();
  }
}

}  // namespace

int barrier(Site site, bool counted) {
  arrive({Stop::kBarrier, site, call_path()});
  std::uint64_t* token = &pool->barrier_tokens[barriers % 2];
  release(token);
  counted_so_far = (turn == 0 ? 0 : counted_so_far) + static_cast<int>(counted);
  if (turn + 1 < grid.threads) {
    give_turn(turn + 1);
  } else {
    counted_at_last_barrier = counted_so_far;
    ++barriers;
    if (grid.order == Order::kShuffled) deal_turns();
    give_turn(0);
  }
  acquire(token);
  return counted_at_last_barrier;
}

std::uint64_t warp_collective(WarpOp op, unsigned mask, std::uint64_t value, unsigned source,
                              Site site) {
  if (mask != ~0U) trap("a warp operation with a partial mask", site);
  arrive({Stop::kWarp, site});
  const unsigned lane = threadIdx.x % kLanes;
  const unsigned warp = threadIdx.x / kLanes;
  values[lane] = value;
  sources[lane] = source;
  std::uint64_t* token = &pool->warp_tokens[warp][warp_syncs[warp] % 2];
  if (op == WarpOp::kSync) release(token);
  if (turn % kLanes + 1 < kLanes) {
    give_turn(turn + 1);
  } else {
    combine(op);
    if (op == WarpOp::kSync) ++warp_syncs[warp];
    give_turn(turn + 1 - kLanes);
  }
  if (op == WarpOp::kSync) acquire(token);
  return results[lane];
}

void require_shared(const void* address, Site site) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(pool->shared);
  if (offset >= grid.shared_bytes) trap("an address that is not in shared memory", site);
}

void trap(const char* what, Site site) {
  std::snprintf(message, sizeof message, "%s at %s:%d, in thread %u of block %u", what, site.file,
                site.line, threadIdx.x, blockIdx.x);
  abandon();
}

GridResult run_grid(const Grid& launched) {
  Fiber caller;
  host = &caller;
  grid = launched;
  gridDim = grid.blocks;
  blockDim = dim3(grid.threads);
  barriers = 0;
  failed = false;
  const unsigned pool_count = checks_races() ? 2 : 1;
  for (unsigned p = 0; p < pool_count; ++p) {
    for (unsigned i = 0; i < grid.threads; ++i) {
      if (pools[p].fibers[i] == nullptr) pools[p].fibers[i] = new Fiber(thread_main, i);
    }
  }
  release(&launch_token);
  run_blocks(pool_count);
  for (Pool& used : pools) {
    for (std::uint64_t& token : used.exit_tokens) acquire(&token);
    if (!failed) continue;
    for (Fiber*& fiber : used.fibers) {  // they stopped in the middle of the kernel
      delete fiber;
      fiber = nullptr;
    }
  }
  host = nullptr;
  return {failed ? message : nullptr, barriers};
}

}  // namespace harness
// NOLINTEND(modernize-avoid-c-arrays,cppcoreguidelines-avoid-c-arrays)
