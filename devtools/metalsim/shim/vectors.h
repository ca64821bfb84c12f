// Vectors. A scalar widens to a vector implicitly; one vector type becomes another only explicitly.
#pragma once

namespace sim {

template <class, int...> struct Indices {};
template <class T, int> using Each = T;

// Metal binds no reference or pointer to a vector's element, so `x` to `w` are only properties.
template <class T, int N>
struct Components {
  T items[N];

#define COMPONENT(name, I)                                             \
  constexpr T get_##name() const { static_assert(I < N); return items[I]; } \
  constexpr T get_##name() const constant { return items[I]; }         \
  constexpr T put_##name(T value) { static_assert(I < N); return items[I] = value; } \
  __declspec(property(get = get_##name, put = put_##name)) T name;
  COMPONENT(x, 0) COMPONENT(y, 1) COMPONENT(z, 2) COMPONENT(w, 3)
#undef COMPONENT
};

}  // namespace sim

namespace metal {

template <class T, int N, class = __make_integer_seq<sim::Indices, int, N>> struct vec;

template <class T, int N, int... I>
struct alignas(sizeof(T) * (N == 3 ? 4 : N)) vec<T, N, sim::Indices<int, I...>>
    : sim::Components<T, N> {
  using Base = sim::Components<T, N>;
  using Base::items;

  vec() = default;
  constexpr vec(sim::Each<T, I>... values) : Base{{values...}} {}
  constexpr vec(T value) : Base{{((void)I, value)...}} {}
  template <class U, enable_if_t<__is_integral(U) || (__is_same(U, bfloat) && __is_same(T, float)), int> = 0>
  constexpr vec(U value) : vec(T(value)) {}
  template <class U> explicit constexpr vec(vec<U, N> other) : vec(T(other.items[I])...) {}
  template <int M, enable_if_t<M == 2 && N == 4, int> = 0>
  constexpr vec(vec<T, M> a, vec<T, M> b) : vec(a[0], a[1], b[0], b[1]) {}
  template <int M, class... U, enable_if_t<M < N && M + sizeof...(U) == N, int> = 0>
  constexpr vec(vec<T, M> head, U... tail) : vec(T(0)) {
    T rest[] = {T(tail)...};
    ((items[I] = I < M ? head[I % M] : rest[I < M ? 0 : I - M]), ...);
  }

  template <int = 0> constexpr vec(constant const vec& other) : vec(T(other.items[I])...) {}
  template <int = 0> constexpr vec(const vec& other) constant : Base{{other.items[I]...}} {}
  constexpr vec(sim::Each<T, I>... values) constant : Base{{values...}} {}

  constexpr T& operator[](int i) { return items[i]; }
  constexpr const T& operator[](int i) const { return items[i]; }
  constexpr T operator[](int i) const constant { return items[i]; }

  template <int... J> vec<T, sizeof...(J)> pick() const { return {items[J]...}; }
  template <int... J> void place(vec<T, sizeof...(J)> values) {
    int i = 0;
    ((items[J] = values[i++]), ...);
  }
#define SWIZZLE(name, ...)                                                      \
  auto get_##name() const { return pick<__VA_ARGS__>(); }                       \
  template <class V> void put_##name(V values) { place<__VA_ARGS__>(values); }  \
  __declspec(property(get = get_##name, put = put_##name)) int name;
  SWIZZLE(xy, 0, 1) SWIZZLE(zw, 2, 3) SWIZZLE(xz, 0, 2) SWIZZLE(yw, 1, 3) SWIZZLE(yx, 1, 0)
  SWIZZLE(yz, 1, 2) SWIZZLE(wz, 3, 2) SWIZZLE(xyz, 0, 1, 2) SWIZZLE(yxwz, 1, 0, 3, 2)
  SWIZZLE(xxzz, 0, 0, 2, 2) SWIZZLE(yyww, 1, 1, 3, 3) SWIZZLE(xxyy, 0, 0, 1, 1)
  SWIZZLE(xzyw, 0, 2, 1, 3) SWIZZLE(zwxy, 2, 3, 0, 1) SWIZZLE(wzyx, 3, 2, 1, 0)
#undef SWIZZLE

#define ARITHMETIC(op)                                                                       \
  friend constexpr vec operator op(vec a, vec b) { return {T(a.items[I] op b.items[I])...}; } \
  vec& operator op##=(vec other) { return *this = *this op other; }
  ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(%)
  ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
#undef ARITHMETIC

#define TEST(op) \
  friend constexpr vec<bool, N> operator op(vec a, vec b) { return {(a.items[I] op b.items[I])...}; }
  TEST(==) TEST(!=) TEST(<) TEST(<=) TEST(>) TEST(>=) TEST(&&) TEST(||)
#undef TEST

  friend constexpr vec operator-(vec a) { return {T(-a.items[I])...}; }
  friend constexpr vec operator~(vec a) { return {T(~a.items[I])...}; }
  friend constexpr vec<bool, N> operator!(vec a) { return {!a.items[I]...}; }
};

// Aligned like its components, for loads and stores.
template <class T, int N, class = __make_integer_seq<sim::Indices, int, N>> struct packed_vec;

template <class T, int N, int... I>
struct packed_vec<T, N, sim::Indices<int, I...>> : sim::Components<T, N> {
  using Base = sim::Components<T, N>;
  using Base::items;

  packed_vec() = default;
  packed_vec(vec<T, N> values) : Base{{values[I]...}} {}
  operator vec<T, N>() const { return {items[I]...}; }
  T& operator[](int i) { return items[i]; }
  const T& operator[](int i) const { return items[i]; }
};

}  // namespace metal

#define VECTORS(T)                                                         \
  typedef metal::vec<T, 2> T##2; typedef metal::packed_vec<T, 2> packed_##T##2; \
  typedef metal::vec<T, 3> T##3; typedef metal::packed_vec<T, 3> packed_##T##3; \
  typedef metal::vec<T, 4> T##4; typedef metal::packed_vec<T, 4> packed_##T##4;
VECTORS(bool) VECTORS(char) VECTORS(uchar) VECTORS(short) VECTORS(ushort) VECTORS(int)
VECTORS(uint) VECTORS(long) VECTORS(ulong) VECTORS(half) VECTORS(bfloat) VECTORS(float)
#undef VECTORS
