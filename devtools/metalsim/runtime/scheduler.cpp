// Runs a grid: one threadgroup after another, and within it each thread until it must wait.
#include "fiber.h"
#include "memory.h"

namespace sim {

static void* scheduler_stack;
static u8* buffer_data[first_variable];

u64 park(State state, int line) {
  Thread* self = running;
  self->state = state;
  self->line = line;
  switch_stack(&self->stack_pointer, scheduler_stack);
  return self->result;
}

void stop() {
  park(Done, 0);
  __builtin_unreachable();
}

static void thread_main() {
  launch->kernel(buffer_data, &running->place);
  stop();
}

static bool faulted() { return launch->fault[0]; }
static u32 in_order(u32 i, u32 count) { return launch->reversed ? count - 1 - i : i; }
static u32 ceildiv(u32 a, u32 b) { return (a + b - 1) / b; }
static u32 min(u32 a, u32 b) { return a < b ? a : b; }

static bool fail_waiting(const Thread& thread, const char* what) {
  describe_fault(thread, "%s", what);
  launch->fault_line = thread.line;
  return false;
}

// Runs the lanes until all have ended or reached a threadgroup barrier. False on a fault.
static bool run_simdgroup(u32 simdgroup, u32 count) {
  Thread* lanes = threads + simdgroup * simd_width;
  while (true) {
    for (u32 i = 0; i < count; i++) {
      running = lanes + in_order(i, count);
      if (running->state == Done) continue;
      switch_stack(&scheduler_stack, running->stack_pointer);
      if (faulted()) return false;
    }

    Thread* first = nullptr;
    u32 active = 0;
    for (Thread* lane = lanes; lane < lanes + count; lane++) {
      if (lane->state == Done) continue;
      active++;
      if (!first) first = lane;
      if (lane->state == first->state && lane->line == first->line) continue;
      if (first->state != AtBarrier) return fail_waiting(*first, "divergent simd operation");
      if (lane->state != AtBarrier) return fail_waiting(*lane, "divergent simd operation");
    }

    switch (first ? first->state : Done) {
      case AtShuffle: finish_shuffle(lanes, count); break;
      case AtReduce: finish_reduce(lanes, count, *first); break;
      case AtSimdBarrier: clock.simd_barrier(simdgroup, first->arguments[0]); break;
      case AtMultiply:
      case AtTensorMultiply:
        if (active < simd_width) return fail_waiting(*first, "a matrix product needs all 32 lanes");
        (first->state == AtMultiply ? finish_multiply : finish_tensor_multiply)(lanes);
        break;
      default: return true;
    }
  }
}

// Creates the threads of one threadgroup, which is smaller at the edge of the grid.
static u32 start_threads(Place place) {
  u32* size = place.group_size;
  for (int d = 0; d < 3; d++)
    size[d] = min(launch->group[d], launch->grid[d] - place.group[d] * launch->group[d]);
  u32 count = size[0] * size[1] * size[2];
  place.simdgroups = ceildiv(count, simd_width);
  u32* at = place.in_group;
  for (at[2] = 0; at[2] < size[2]; at[2]++)
    for (at[1] = 0; at[1] < size[1]; at[1]++)
      for (at[0] = 0; at[0] < size[0]; at[0]++, place.index++) {
        for (int d = 0; d < 3; d++) place.in_grid[d] = place.group[d] * launch->group[d] + at[d];
        Thread& thread = threads[place.index];
        thread.stack_pointer = new_stack(place.index, thread_main);
        thread.state = Ready;
        thread.place = place;
      }
  return count;
}

static bool run_threadgroup(const Place& place) {
  u32 count = start_threads(place), simdgroups = ceildiv(count, simd_width);
  clock.start_group();
  launch->groups_started++;
  while (true) {
    for (u32 i = 0; i < simdgroups; i++) {
      u32 simdgroup = in_order(i, simdgroups);
      if (!run_simdgroup(simdgroup, min(simd_width, count - simdgroup * simd_width))) return false;
    }
    const Thread& first = threads[0];
    for (const Thread* other = threads; other < threads + count; other++)
      if (other->state != first.state || other->line != first.line)
        return fail_waiting(first.state == Done ? *other : first, "some threads skip this barrier");
    if (first.state == Done) return true;
    clock.barrier(first.arguments[0]);
  }
}

extern "C" void sim_run(Launch* described) {
  launch = described;
  threadgroup_bytes = 0;
  for (u32 i = 0; i < first_variable; i++) buffer_data[i] = stretch_data(i);

  Place place = {};
  u32* groups = place.group_count;
  for (int d = 0; d < 3; d++) {
    place.grid_size[d] = launch->grid[d];
    place.full_group_size[d] = launch->group[d];
    groups[d] = ceildiv(launch->grid[d], launch->group[d]);
  }
  place.full_simdgroups = ceildiv(launch->group[0] * launch->group[1] * launch->group[2], simd_width);

  u32 count = launch->sampled ? launch->sampled_count : groups[0] * groups[1] * groups[2];
  for (u32 i = 0; i < count; i++) {
    u32 group = launch->sampled ? launch->sampled[i] : in_order(i, count);
    place.group[0] = group % groups[0];
    place.group[1] = group / groups[0] % groups[1];
    place.group[2] = group / groups[0] / groups[1];
    if (!run_threadgroup(place)) return;
  }
}

}  // namespace sim
