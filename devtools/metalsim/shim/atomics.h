// Atomics. Only updates may overlap: loads and stores are checked like plain ones, because a
// counter that is cleared or read while others add to it is a missing barrier all the same.
#pragma once

namespace metal {

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  static_assert(sizeof(T) == 4);
  using Value = T;
  T sim_value;
  atomic& operator=(const atomic&) = delete;
};

typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

#define UPDATE(space, name, how, operand)                                                  \
  template <class T>                                                                       \
  T name(volatile space atomic<T>* at, typename atomic<T>::Value x, memory_order) {        \
    return as_type<T>(                                                                     \
        sim::sim_atomic_update((space void*)at, as_type<uint>(T(operand)), sim::number<T>(), sim::how)); \
  }
#define ATOMICS(space)                                                                     \
  template <class T>                                                                       \
  T atomic_load_explicit(const volatile space atomic<T>* at, memory_order) {               \
    return at->sim_value;                                                                  \
  }                                                                                        \
  template <class T>                                                                       \
  void atomic_store_explicit(volatile space atomic<T>* at, typename atomic<T>::Value x, memory_order) { \
    at->sim_value = x;                                                                     \
  }                                                                                        \
  UPDATE(space, atomic_exchange_explicit, Replace, x)                                      \
  UPDATE(space, atomic_fetch_add_explicit, Sum, x)                                         \
  UPDATE(space, atomic_fetch_sub_explicit, Sum, -x)                                        \
  UPDATE(space, atomic_fetch_max_explicit, Max, x)                                         \
  UPDATE(space, atomic_fetch_min_explicit, Min, x)                                         \
  UPDATE(space, atomic_fetch_and_explicit, And, x)                                         \
  UPDATE(space, atomic_fetch_or_explicit, Or, x)                                           \
  UPDATE(space, atomic_fetch_xor_explicit, Xor, x)
ATOMICS(device) ATOMICS(threadgroup)
#undef ATOMICS
#undef UPDATE

}  // namespace metal
