// 8x8 matrices, spread over a simdgroup at two elements per lane.
#pragma once

namespace metal {

template <class T, int Columns, int Rows = Columns>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8 && is_floating_point_v<T>);

 public:
  // Metal's has the type of all 64 elements, so it is no pair: it can be indexed, or cast to one.
  struct storage_type {
    vec<T, 2> sim_pair;
    T& operator[](int i) { return sim_pair[i]; }
    T operator[](int i) const { return sim_pair[i]; }
  } sim_storage;

  simdgroup_matrix() = default;

  // As in Metal, the value goes on the diagonal.
  explicit simdgroup_matrix(T diagonal) {
    uint lane = sim::sim_lane(), row = sim::matrix_row(lane), column = sim::matrix_column(lane);
    sim_storage.sim_pair = {select(T(0), diagonal, row == column),
                            select(T(0), diagonal, row == column + 1)};
  }

  thread storage_type& thread_elements() thread { return sim_storage; }
  const thread storage_type& thread_elements() const thread { return sim_storage; }
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;

template <class T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.sim_storage.sim_pair = value;
  return filled;
}

// Where this lane's two elements lie in memory.
inline ulong2 lane_offsets(ulong stride, ulong2 origin, bool transpose) {
  ulong row = sim::matrix_row(sim::sim_lane()), column = sim::matrix_column(sim::sim_lane());
  ulong first = origin.y * stride + origin.x + (transpose ? column * stride + row : row * stride + column);
  return {first, first + (transpose ? stride : 1)};
}

#define TRANSFERS(space)                                                                       \
  template <class T>                                                                           \
  void simdgroup_load(thread simdgroup_matrix<T, 8, 8>& matrix, const space T* from, ulong stride = 8, \
                      ulong2 origin = 0, bool transpose = false) {                             \
    ulong2 at = lane_offsets(stride, origin, transpose);                                       \
    matrix.sim_storage.sim_pair = {from[at.x], from[at.y]};                                    \
  }                                                                                            \
  template <class T>                                                                           \
  void simdgroup_store(simdgroup_matrix<T, 8, 8> matrix, space T* to, ulong stride = 8,              \
                       ulong2 origin = 0, bool transpose = false) {                            \
    ulong2 at = lane_offsets(stride, origin, transpose);                                       \
    to[at.x] = matrix.sim_storage.sim_pair.x;                                                  \
    to[at.y] = matrix.sim_storage.sim_pair.y;                                                  \
  }
TRANSFERS(device) TRANSFERS(threadgroup)
#undef TRANSFERS

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(thread simdgroup_matrix<D, 8, 8>& d, simdgroup_matrix<A, 8, 8> a,
                                   simdgroup_matrix<B, 8, 8> b, simdgroup_matrix<C, 8, 8> c, SIM_CALL_SITE) {
  vec<A, 2> x = a.sim_storage.sim_pair;
  vec<B, 2> y = b.sim_storage.sim_pair;
  vec<C, 2> z = c.sim_storage.sim_pair;
  ulong pair = sim::sim_multiply_accumulate(x.x, x.y, y.x, y.y, z.x, z.y, line);
  d.sim_storage.sim_pair = {D(as_type<float>(uint(pair))), D(as_type<float>(uint(pair >> 32)))};
}

template <class D, class A, class B>
void simdgroup_multiply(thread simdgroup_matrix<D, 8, 8>& d, simdgroup_matrix<A, 8, 8> a, simdgroup_matrix<B, 8, 8> b,
                        SIM_CALL_SITE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8, 8>(0.0f), line);
}

}  // namespace metal
