#include "fiber.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the sanitizers' names.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** stack, size_t* bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, size_t bytes);

// Pushes the callee-saved registers, stores the stack pointer, and pops those of another stack.
void harness_switch_stacks(void** save, void* restore);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl harness_switch_stacks
  .hidden harness_switch_stacks
  .type harness_switch_stacks, @function
harness_switch_stacks:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");
// Six registers, the entry point, and the null return address that a call would have left.
constexpr std::size_t kFrameWords = 8;
constexpr std::size_t kEntryWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl harness_switch_stacks
  .hidden harness_switch_stacks
  .type harness_switch_stacks, %function
harness_switch_stacks:
  .irp pair, "x19, x20", "x21, x22", "x23, x24", "x25, x26", "x27, x28", "d8, d9", "d10, d11", "d12, d13", "d14, d15", "x29, x30"
  stp \pair, [sp, #-16]!
  .endr
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  .irp pair, "x29, x30", "d14, d15", "d12, d13", "d10, d11", "d8, d9", "x27, x28", "x25, x26", "x23, x24", "x21, x22", "x19, x20"
  ldp \pair, [sp], #16
  .endr
  ret
  .popsection
)");
constexpr std::size_t kFrameWords = 20;
constexpr std::size_t kEntryWord = 1;  // x30
#else
#error "The CUDA harness switches stacks on x86-64 and AArch64 only"
#endif

namespace harness {
namespace {

constexpr std::size_t kGuardBytes = 64 << 10;
constexpr std::size_t kStackBytes = 256 << 10;
constexpr unsigned kTsanNoSync = 1;  // __tsan_switch_to_fiber_no_sync

// Where AddressSanitizer is to report the stack that was just left: a thread's is not known sooner.
const void** left_stack;
std::size_t* left_stack_bytes;

}  // namespace

Fiber::Fiber() : tsan_fiber_(checks_races() ? __tsan_get_current_fiber() : nullptr) {}

Fiber::Fiber(void (*entry)(), std::size_t index)
    : mapping_(mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      stack_bytes_(kStackBytes) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  mprotect(mapping_, kGuardBytes, PROT_NONE);
  char* stack = static_cast<char*>(mapping_) + kGuardBytes;
  stack_ = stack;
  auto* frame = reinterpret_cast<std::uintptr_t*>(stack + kStackBytes - index % 64 * 448);
  frame -= kFrameWords;
  frame[kEntryWord] = reinterpret_cast<std::uintptr_t>(entry);
  stack_pointer_ = frame;
  if (checks_races()) tsan_fiber_ = __tsan_create_fiber(0);
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  if (checks_races()) __tsan_destroy_fiber(tsan_fiber_);
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(stack_, stack_bytes_);
  munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::switch_to(Fiber& next) {
  if (__sanitizer_start_switch_fiber != nullptr) {
    void* saved = nullptr;
    left_stack = &stack_;
    left_stack_bytes = &stack_bytes_;
    __sanitizer_start_switch_fiber(&saved, next.stack_, next.stack_bytes_);
    harness_switch_stacks(&stack_pointer_, next.stack_pointer_);
    __sanitizer_finish_switch_fiber(saved, left_stack, left_stack_bytes);
    return;
  }
  if (checks_races()) __tsan_switch_to_fiber(next.tsan_fiber_, kTsanNoSync);
  harness_switch_stacks(&stack_pointer_, next.stack_pointer_);
}

void Fiber::entered() {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, left_stack, left_stack_bytes);
  }
}

bool checks_races() { return __tsan_create_fiber != nullptr; }

void release(void* token) {
  if (checks_races()) __tsan_release(token);
}

void acquire(void* token) {
  if (checks_races()) __tsan_acquire(token);
}

}  // namespace harness
