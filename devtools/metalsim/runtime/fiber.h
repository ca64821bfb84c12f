// A stack per GPU thread, and the switch between stacks.
#pragma once
#include "launch.h"

// Pushes the callee-saved registers, stores the stack pointer in *save, and pops those at `resume`.
extern "C" [[gnu::visibility("hidden")]] void switch_stack(void** save, void* resume);

#if defined(__x86_64__)
asm(R"(
  .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
constexpr int frame_words = 8, return_word = 6;
#elif defined(__aarch64__)
asm(R"(
  .text
  .p2align 2
switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];   stp x21, x22, [sp, #16];  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48];  stp x27, x28, [sp, #64];  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];   ldp x21, x22, [sp, #16];  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48];  ldp x27, x28, [sp, #64];  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
constexpr int frame_words = 20, return_word = 11;
#endif

namespace sim {

// Not a power of two, so that the tops of the stacks do not share cache sets.
constexpr u64 stack_bytes = (1 << 18) + 4096 + 320;

// A stack that calls `start` when it is first switched to.
inline void* new_stack(u32 index, void (*start)()) {
  void** frame = (void**)(stretch_data(stack_stretch) + (index + 1) * stack_bytes) - frame_words;
  frame[return_word] = (void*)start;
  return frame;
}

}  // namespace sim
