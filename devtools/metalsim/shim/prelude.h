// Precompiled once, and put before every kernel, as MLX puts its utils.h.
#include <metal_stdlib>
#include "mlx/backend/metal/kernels/utils.h"

// Metal reserves these words and OpenCL does not.
#define vertex __kernel
#define fragment __kernel

// The values of Metal's kernel attributes, which the generated entry point asks for by name.
namespace sim::attributes {

using At = const Place&;
__attribute__((always_inline))
inline uint3 triple(const uint (&values)[3]) { return {values[0], values[1], values[2]}; }

inline uint3 thread_position_in_grid(At at) { return triple(at.in_grid); }
inline uint3 thread_position_in_threadgroup(At at) { return triple(at.in_group); }
inline uint3 threadgroup_position_in_grid(At at) { return triple(at.group); }
inline uint3 threadgroups_per_grid(At at) { return triple(at.group_count); }
inline uint3 threads_per_grid(At at) { return triple(at.grid_size); }
inline uint3 threads_per_threadgroup(At at) { return triple(at.group_size); }
inline uint3 dispatch_threads_per_threadgroup(At at) { return triple(at.full_group_size); }
inline uint thread_index_in_threadgroup(At at) { return at.index; }
inline uint thread_index_in_simdgroup(At at) { return at.index % 32; }
inline uint simdgroup_index_in_threadgroup(At at) { return at.index / 32; }
inline uint simdgroups_per_threadgroup(At at) { return at.simdgroups; }
inline uint dispatch_simdgroups_per_threadgroup(At at) { return at.full_simdgroups; }
inline uint threads_per_simdgroup(At) { return 32; }
inline uint thread_execution_width(At) { return 32; }

}  // namespace sim::attributes
