// Barriers, and operations across the 32 lanes of a simdgroup.
#pragma once

#define SIM_CALL_SITE int line = __builtin_LINE()

namespace sim {

// The runtime computes in float, int and uint.
template <class T>
using Wide = metal::conditional_t<metal::is_floating_point_v<T>, float,
                                  metal::conditional_t<__is_signed(T), int, uint>>;
template <class T>
constexpr Number number() {
  return metal::is_floating_point_v<T> ? Float : __is_signed(T) ? Signed : Unsigned;
}

template <class T>
T shuffle(T x, uint source, int line) {
  static_assert(sizeof(T) <= 4, "Metal has no 64-bit simd operations");
  using Bits = metal::conditional_t<sizeof(T) == 4, uint, metal::conditional_t<sizeof(T) == 2, ushort, uchar>>;
  return as_type<T>(Bits(sim_shuffle(as_type<Bits>(x), source, line)));
}

template <class T, int N, int... I>
metal::vec<T, N> shuffle(metal::vec<T, N, Indices<int, I...>> x, uint source, int line) {
  return {shuffle(x[I], source, line)...};
}

template <class T>
T reduce(T x, Combine how, Scan scan, int line) {
  static_assert(sizeof(T) <= 4, "Metal has no 64-bit simd operations");
  static_assert(!__is_same(T, bool), "Metal has no simd reductions of bool");
  return T(as_type<Wide<T>>(sim_reduce(as_type<uint>(Wide<T>(x)), number<T>(), how, scan, line)));
}

template <class T, int N, int... I>
metal::vec<T, N> reduce(metal::vec<T, N, Indices<int, I...>> x, Combine how, Scan scan, int line) {
  return {reduce(x[I], how, scan, line)...};
}

inline uint ballot(bool vote, int line) { return reduce(uint(vote) << sim_lane(), Or, Whole, line); }

}  // namespace sim

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = sim::FenceDevice, mem_threadgroup = sim::FenceThreadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags flags, SIM_CALL_SITE) {
  sim::sim_threadgroup_barrier(int(flags), line);
}
inline void simdgroup_barrier(mem_flags flags, SIM_CALL_SITE) {
  sim::sim_simdgroup_barrier(int(flags), line);
}

#define SHUFFLE(name, source)                    \
  template <class T>                             \
  T name(T x, ushort n, SIM_CALL_SITE) {         \
    uint lane = sim::sim_lane();                 \
    return sim::shuffle(x, source, line);        \
  }
SHUFFLE(simd_shuffle, n)
SHUFFLE(simd_broadcast, n)
SHUFFLE(simd_shuffle_xor, lane ^ n)
SHUFFLE(simd_shuffle_up, lane >= n ? lane - n : lane)
SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)
SHUFFLE(simd_shuffle_rotate_up, (lane - n) % 32)
SHUFFLE(simd_shuffle_rotate_down, (lane + n) % 32)
#undef SHUFFLE

template <class T>
T simd_shuffle_and_fill_up(T x, T filling, ushort n, SIM_CALL_SITE) {
  T moved = simd_shuffle_rotate_up(x, n, line), filled = simd_shuffle_rotate_up(filling, n, line);
  return sim::sim_lane() >= n ? moved : filled;
}

template <class T>
T simd_broadcast_first(T x, SIM_CALL_SITE) {
  return sim::shuffle(x, ctz(sim::ballot(true, line)), line);
}

#define REDUCE(name, how, scan) \
  template <class T>            \
  T name(T x, SIM_CALL_SITE) { return sim::reduce(x, sim::how, sim::scan, line); }
REDUCE(simd_sum, Sum, Whole) REDUCE(simd_product, Product, Whole)
REDUCE(simd_max, Max, Whole) REDUCE(simd_min, Min, Whole)
REDUCE(simd_and, And, Whole) REDUCE(simd_or, Or, Whole) REDUCE(simd_xor, Xor, Whole)
REDUCE(simd_prefix_inclusive_sum, Sum, Inclusive)
REDUCE(simd_prefix_exclusive_sum, Sum, Exclusive)
REDUCE(simd_prefix_inclusive_product, Product, Inclusive)
REDUCE(simd_prefix_exclusive_product, Product, Exclusive)
#undef REDUCE

class simd_vote {
  ulong bits;

 public:
  typedef ulong vote_t;
  explicit constexpr simd_vote(vote_t bits = 0) : bits(bits) {}
  explicit constexpr operator vote_t() const { return bits; }
};

inline simd_vote simd_ballot(bool vote, SIM_CALL_SITE) { return simd_vote(sim::ballot(vote, line)); }
inline bool simd_any(bool vote, SIM_CALL_SITE) { return sim::ballot(vote, line); }
inline bool simd_all(bool vote, SIM_CALL_SITE) { return !sim::ballot(!vote, line); }
inline bool simd_is_first(SIM_CALL_SITE) { return ctz(sim::ballot(true, line)) == sim::sim_lane(); }

}  // namespace metal
