// 8x8 matrices, spread over a simdgroup at two elements per lane.
#pragma once

namespace metal {

template <class T, int Columns = 8, int Rows = 8>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8 && is_floating_point_v<T>);
  vec<T, 2> elements;

 public:
  simdgroup_matrix() = default;

  // As in Metal, the value goes on the diagonal.
  explicit simdgroup_matrix(T diagonal) {
    uint lane = sim::sim_lane(), row = sim::matrix_row(lane), column = sim::matrix_column(lane);
    elements = {select(T(0), diagonal, row == column), select(T(0), diagonal, row == column + 1)};
  }

  thread vec<T, 2>& thread_elements() thread { return elements; }
  const thread vec<T, 2>& thread_elements() const thread { return elements; }
};

typedef simdgroup_matrix<float> simdgroup_float8x8;
typedef simdgroup_matrix<half> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat> simdgroup_bfloat8x8;

template <class T, int Columns = 8, int Rows = 8>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.thread_elements() = value;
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
  void simdgroup_load(thread simdgroup_matrix<T>& matrix, const space T* from, ulong stride = 8, \
                      ulong2 origin = 0, bool transpose = false) {                             \
    ulong2 at = lane_offsets(stride, origin, transpose);                                       \
    matrix.thread_elements() = {from[at.x], from[at.y]};                                       \
  }                                                                                            \
  template <class T>                                                                           \
  void simdgroup_store(simdgroup_matrix<T> matrix, space T* to, ulong stride = 8,              \
                       ulong2 origin = 0, bool transpose = false) {                            \
    ulong2 at = lane_offsets(stride, origin, transpose);                                       \
    to[at.x] = matrix.thread_elements().x;                                                     \
    to[at.y] = matrix.thread_elements().y;                                                     \
  }
TRANSFERS(device) TRANSFERS(threadgroup)
#undef TRANSFERS

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(thread simdgroup_matrix<D>& d, simdgroup_matrix<A> a,
                                   simdgroup_matrix<B> b, simdgroup_matrix<C> c, SIM_CALL_SITE) {
  vec<A, 2> x = a.thread_elements();
  vec<B, 2> y = b.thread_elements();
  vec<C, 2> z = c.thread_elements();
  ulong pair = sim::sim_multiply_accumulate(x.x, x.y, y.x, y.y, z.x, z.y, line);
  d.thread_elements() = {D(as_type<float>(uint(pair))), D(as_type<float>(uint(pair >> 32)))};
}

template <class D, class A, class B>
void simdgroup_multiply(thread simdgroup_matrix<D>& d, simdgroup_matrix<A> a, simdgroup_matrix<B> b,
                        SIM_CALL_SITE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix(0.0f), line);
}

}  // namespace metal
