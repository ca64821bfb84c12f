// Which accesses no barrier orders. A clock ticks at each barrier, and each writable item remembers
// its last write and read, so a race is found whether or not it changed the result in this run.
#pragma once
#include "launch.h"

namespace sim {

enum Space { Device, Threadgroup };

// `who` is a thread, or several lanes of one simdgroup, or threads of several simdgroups.
constexpr u32 several_lanes = max_threads, several_simdgroups = 2 * max_threads;

struct Stamp {
  u64 time : 48;  // 0 for never
  u64 who : 15;
  u64 atomic : 1;
};

struct History {
  Stamp write, read;
};

struct Clock {
  u64 now, group_start;
  u64 last_barrier[2], last_simd_barrier[2][max_threads / simd_width];

  void start_group() { group_start = last_barrier[Device] = last_barrier[Threadgroup] = ++now; }

  void barrier(int fences) {
    ++now;
    if (fences & FenceDevice) last_barrier[Device] = now;
    if (fences & FenceThreadgroup) last_barrier[Threadgroup] = now;
  }

  void simd_barrier(u32 simdgroup, int fences) {
    ++now;
    if (fences & FenceDevice) last_simd_barrier[Device][simdgroup] = now;
    if (fences & FenceThreadgroup) last_simd_barrier[Threadgroup][simdgroup] = now;
  }
};

inline Clock clock;

inline u32 simdgroup_of(u32 who) {
  return who == several_simdgroups ? ~0u : who % max_threads / simd_width;
}

inline bool by_earlier_group(Stamp stamp) { return stamp.time && stamp.time < clock.group_start; }

// Whether `stamp`, made in this threadgroup, may be concurrent with what `thread` does now.
inline bool unordered(Stamp stamp, Space space, u32 thread) {
  if (stamp.time < clock.last_barrier[space] || stamp.who == thread) return false;
  u32 simdgroup = thread / simd_width;
  return simdgroup_of(stamp.who) != simdgroup ||
         stamp.time >= clock.last_simd_barrier[space][simdgroup];
}

// One stamp that stands for both `earlier` and an access by `thread` that may overlap it.
inline Stamp joined(Stamp earlier, Space space, u32 thread) {
  u32 who = thread;
  if (unordered(earlier, space, thread))
    who = simdgroup_of(earlier.who) == thread / simd_width ? several_lanes + thread
                                                           : several_simdgroups;
  return {clock.now, who, false};
}

}  // namespace sim
