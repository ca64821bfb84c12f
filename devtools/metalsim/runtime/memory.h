// Checks every access. Kernels are built with clang's thread sanitizer, which calls a hook before
// each load and store; these are our own hooks, not the sanitizer's library.
#pragma once
#include "races.h"
#include "simd.h"

namespace sim {

enum Access { Read, Write, Update };

inline u64 threadgroup_bytes;
inline History variable_histories[max_threadgroup_bytes];

template <class... Values>
[[noreturn]] [[gnu::cold]] void fail_in(u64 stretch, const char* format, Values... values) {
  launch->fault_buffer = stretch;
  fail(format, values...);
}

inline void check_order(u64 stretch, u64 item, Access access) {
  const Buffer& buffer = launch->buffers[stretch];
  History& history = buffer.history[item];
  Space space = stretch < first_variable ? Device : Threadgroup;
  u32 thread = running->place.index;
  u64 byte = item << buffer.item_bits;
  bool both_atomic = access == Update && history.write.atomic;

  if (space == Device && !both_atomic &&
      (by_earlier_group(history.write) || (access != Read && by_earlier_group(history.read))))
    fail_in(stretch, "two threadgroups race on byte %lu", byte);
  bool fresh = history.write.time < (space == Device ? 1 : clock.group_start);
  if (fresh && access != Write && !buffer.initialised)
    fail_in(stretch, "read of uninitialised byte %lu, or a missing barrier", byte);
  if (!both_atomic && unordered(history.write, space, thread))
    fail_in(stretch, "missing barrier: another thread wrote byte %lu", byte);
  if (access != Read && unordered(history.read, space, thread))
    fail_in(stretch, "missing barrier: another thread read byte %lu", byte);

  Stamp& stamp = access == Read ? history.read : history.write;
  // A thread's update must not hide its own plain write from the other threads' updates.
  bool hides_write = !stamp.atomic && unordered(stamp, space, thread ^ 1);
  stamp = joined(stamp, space, thread);
  stamp.atomic = access == Update && !hides_write;
}

// Each threadgroup is taken to fetch a line once, however many of its threads then load from it.
inline void count_lines(Buffer& buffer, u64 offset, u64 size) {
  for (u64 line = offset >> line_bits; line <= (offset + size - 1) >> line_bits; line++) {
    if (buffer.last_loader[line] == launch->groups_started) continue;
    buffer.last_loader[line] = launch->groups_started;
    buffer.loaded += 1 << line_bits;
  }
}

[[gnu::always_inline]] inline void check(const void* address, u64 size, Access access) {
  u64 stretch = u64((const u8*)address - launch->arena) >> stretch_bits;
  if (stretch == stack_stretch || !size) return;
  launch->fault_caller = __builtin_return_address(0);
  if (stretch > stack_stretch) {
    // Program-scope constants lie beside the kernel's code.
    u64 distance = __builtin_labs((const u8*)address - (const u8*)launch->kernel);
    if (access == Read && distance < 1 << 20) return;
    fail("%s out of bounds of every buffer", access == Read ? "read" : "write");
  }
  Buffer& buffer = launch->buffers[stretch];
  long offset = (const u8*)address - stretch_data(stretch);
  if (offset < 0 || offset + size > buffer.size)
    fail_in(stretch, "%s out of bounds: %lu bytes at %ld of %lu",
            access == Read ? "read" : "write", size, offset, buffer.size);
  (access == Read ? buffer.read : buffer.written) += size;
  if (!buffer.writable) {
    if (access != Read) fail_in(stretch, "write to an input, at byte %ld", offset);
    __builtin_memset(buffer.touched + offset, 1, size);
    count_lines(buffer, offset, size);
    return;
  }
  u64 last = (offset + size - 1) >> buffer.item_bits;
  for (u64 item = offset >> buffer.item_bits; item <= last; item++)
    check_order(stretch, item, access);
}

extern "C" {

void* sim_threadgroup_variable(int slot, u64 bytes) {
  Buffer& variable = launch->buffers[first_variable + slot];
  u8* data = stretch_data(first_variable + slot);
  if (!variable.size) {
    variable = {.size = bytes, .writable = true, .history = variable_histories + threadgroup_bytes};
    threadgroup_bytes += bytes;
    launch->fault_caller = __builtin_return_address(0);
    if (threadgroup_bytes > max_threadgroup_bytes)
      fail("threadgroup memory of %lu bytes is over 32 KB", threadgroup_bytes);
    memset(data, 0xFF, bytes);
  }
  return data;
}

u32 sim_atomic_update(void* address, u32 bits, Number number, Combine how) {
  if (launch->checked) check(address, sizeof bits, Update);
  u32 before = *(u32*)address;
  *(u32*)address = combine(before, bits, number, how);
  return before;
}

#define HOOKS(size)                                                          \
  void __tsan_read##size(void* at) { check(at, size, Read); }                \
  void __tsan_write##size(void* at) { check(at, size, Write); }              \
  void __tsan_unaligned_read##size(void* at) { check(at, size, Read); }      \
  void __tsan_unaligned_write##size(void* at) { check(at, size, Write); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_init() {}

void* __tsan_memset(void* to, int byte, u64 size) {
  check(to, size, Write);
  return memset(to, byte, size);
}

void* __tsan_memmove(void* to, const void* from, u64 size) {
  check(from, size, Read);
  check(to, size, Write);
  return memmove(to, from, size);
}
[[gnu::alias("__tsan_memmove")]] void* __tsan_memcpy(void*, const void*, u64);

#define REPORT(handler, what)                            \
  void __ubsan_handle_##handler##_minimal_abort() {      \
    launch->fault_caller = __builtin_return_address(0);  \
    fail("%s", what);                                    \
  }
REPORT(type_mismatch, "misaligned access")
REPORT(out_of_bounds, "array index out of bounds")
REPORT(divrem_overflow, "integer division by zero")
REPORT(missing_return, "a function ends without returning its value")
}

}  // namespace sim
