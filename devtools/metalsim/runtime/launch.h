// One launch as Python describes it (see ../launch.py), and the state of the running threadgroup.
#pragma once
#include "calls.h"
#include "tensor_lane.h"

extern "C" {
int snprintf(char*, unsigned long, const char*, ...);
void* memmove(void*, const void*, unsigned long);
void* memset(void*, int, unsigned long);
}

namespace sim {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long;

constexpr u32 simd_width = 32, max_threads = 1024, max_threadgroup_bytes = 32768;

// The arena has one stretch of 32 GiB per buffer, whose data starts in the middle, so even a wild
// 32-bit index stays in its own stretch. Threadgroup variables and the stacks have stretches too.
constexpr u32 stretch_bits = 35, first_variable = 31, stack_stretch = 63;

constexpr u32 line_bits = 7;  // a core fetches memory in lines of 128 bytes

struct Buffer {
  u64 size;
  u64 item_bits;  // log2 of the bytes that share one history
  u64 writable, initialised;
  u8* touched;              // inputs: one flag per byte
  u32* last_loader;         // inputs: for each line, the last threadgroup to load it
  struct History* history;  // outputs and threadgroup variables: one per item
  u64 read, written, loaded;
};

struct Launch {
  u8* arena;
  void (*kernel)(u8* const* buffers, const Place*);
  u32 grid[3], group[3];
  u32 checked, reversed;
  const u32* sampled;  // the only threadgroups to run, or null for all
  u32 sampled_count;
  u32 groups_started;
  u64 matrix_flops;
  Buffer buffers[stack_stretch];
  // Set by a fault, with -1, 0 and null for unknown.
  int fault_buffer, fault_line;
  void* fault_caller;
  char fault[400];
};

enum State { Ready, AtShuffle, AtReduce, AtMultiply, AtTensorMultiply, AtSimdBarrier, AtBarrier, Done };

struct Thread {
  void* stack_pointer;
  State state;
  int line;
  u32 arguments[6];
  u32 tensor[TensorSlots];
  u64 result;
  Place place;
};

inline Launch* launch;
inline Thread threads[max_threads];
inline Thread* running;

inline u8* stretch_data(u64 stretch) {
  return launch->arena + (stretch << stretch_bits) + (1ul << (stretch_bits - 1));
}

// Both return to the scheduler, which resumes a parked thread later and a stopped one never.
u64 park(State, int line);
[[noreturn]] void stop();

template <class... Values>
void describe_fault(const Thread& thread, const char* format, Values... values) {
  const Place& at = thread.place;
  char* text = launch->fault;
  int used = snprintf(text, sizeof launch->fault, format, values...);
  snprintf(text + used, sizeof launch->fault - used, " (thread %u of threadgroup %u,%u,%u)",
           at.index, at.group[0], at.group[1], at.group[2]);
}

template <class... Values>
[[noreturn]] [[gnu::cold]] void fail(const char* format, Values... values) {
  describe_fault(*running, format, values...);
  stop();
}

}  // namespace sim
