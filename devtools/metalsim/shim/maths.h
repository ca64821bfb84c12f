// Maths. Scalars have one overload per type, so that mixed arguments are ambiguous as in Metal.
// `fast::` and `precise::` are the same functions here, except for the logarithms.
#pragma once

namespace metal {

#define EACH_FLOAT(define, ...) define(float, __VA_ARGS__) define(half, __VA_ARGS__) define(bfloat, __VA_ARGS__)
#define EACH_INTEGER(define, ...)                                                     \
  define(int8_t, __VA_ARGS__) define(uchar, __VA_ARGS__) define(short, __VA_ARGS__)   \
  define(ushort, __VA_ARGS__) define(int, __VA_ARGS__) define(uint, __VA_ARGS__)      \
  define(long, __VA_ARGS__) define(ulong, __VA_ARGS__)

// The arguments after the first widen to its vector type, as scalars do in Metal.
#define ON_VECTOR1(name)                                                          \
  template <class T, int N, int... I>                                             \
  inline auto name(vec<T, N, sim::Indices<int, I...>> x) {                        \
    return vec<decltype(name(T())), N>(name(x[I])...);                            \
  }
#define ON_VECTOR2(name)                                                          \
  template <class T, int N, int... I>                                             \
  inline vec<T, N> name(vec<T, N, sim::Indices<int, I...>> x, Like<T, N> y) {     \
    return {name(x[I], y[I])...};                                                 \
  }
#define ON_VECTOR3(name)                                                                    \
  template <class T, int N, int... I>                                                       \
  inline vec<T, N> name(vec<T, N, sim::Indices<int, I...>> x, Like<T, N> y, Like<T, N> z) { \
    return {name(x[I], y[I], z[I])...};                                                     \
  }
template <class T, int N> using Like = conditional_t<true, vec<T, N>, void>;

#define FLOAT1(T, name, value) inline T name(T a) { float x = a; return T(value); }
#define FLOAT2(T, name, value) inline T name(T a, T b) { float x = a, y = b; return T(value); }
#define FLOAT3(T, name, value) inline T name(T a, T b, T c) { float x = a, y = b, z = c; return T(value); }
#define FLOAT_TEST(T, name) inline bool name(T x) { return __builtin_##name(float(x)); }
#define INTEGER1(T, name, value) constexpr T name(T x) { return T(value); }
#define INTEGER2(T, name, value) constexpr T name(T x, T y) { return T(value); }
#define INTEGER3(T, name, value) constexpr T name(T x, T y, T z) { return T(value); }

#define MATHS1(name, value) EACH_FLOAT(FLOAT1, name, value) ON_VECTOR1(name)
#define MATHS2(name, value) EACH_FLOAT(FLOAT2, name, value) ON_VECTOR2(name)
#define MATHS3(name, value) EACH_FLOAT(FLOAT3, name, value) ON_VECTOR3(name)
#define LIBM1(name) MATHS1(name, __builtin_##name##f(x))
#define LIBM2(name) MATHS2(name, __builtin_##name##f(x, y))
#define TEST(name) EACH_FLOAT(FLOAT_TEST, name) ON_VECTOR1(name)
#define WIDTH (8 * int(sizeof x))
#define BITS (ulong(x) & ~0ul >> (64 - WIDTH))

EACH_INTEGER(INTEGER1, abs, x < 0 ? -x : x)
EACH_INTEGER(INTEGER2, min, x < y ? x : y)
EACH_INTEGER(INTEGER2, max, x < y ? y : x)
EACH_INTEGER(INTEGER3, clamp, min(max(x, y), z))
EACH_INTEGER(INTEGER2, mulhi, __int128(x) * y >> WIDTH)
EACH_INTEGER(INTEGER1, popcount, __builtin_popcountl(BITS)) ON_VECTOR1(popcount)
EACH_INTEGER(INTEGER1, clz, x ? __builtin_clzl(BITS) - (64 - WIDTH) : WIDTH) ON_VECTOR1(clz)
EACH_INTEGER(INTEGER1, ctz, x ? __builtin_ctzl(BITS) : WIDTH) ON_VECTOR1(ctz)
EACH_INTEGER(INTEGER1, reverse_bits, __builtin_bitreverse64(BITS) >> (64 - WIDTH))

// Signed types extend the field's sign.
template <class T>
constexpr T extract_bits(T x, uint offset, uint bits) {
  return bits ? T(T(x << (WIDTH - offset - bits)) >> (WIDTH - bits)) : T(0);
}

template <class T>
constexpr T insert_bits(T x, T field, uint offset, uint bits) {
  T mask = bits ? T(~0ul >> (64 - bits) << offset) : T(0);
  return (x & ~mask) | (field << offset & mask);
}

LIBM1(fabs) LIBM1(floor) LIBM1(ceil) LIBM1(rint) LIBM1(round) LIBM1(trunc) LIBM1(sqrt)
LIBM1(exp) LIBM1(exp2) LIBM1(log10)
LIBM1(sin) LIBM1(cos) LIBM1(tan) LIBM1(atan) LIBM1(sinh) LIBM1(cosh) LIBM1(tanh)
LIBM2(fmax) LIBM2(fmin) LIBM2(fmod) LIBM2(pow) LIBM2(atan2) LIBM2(copysign)
TEST(isnan) TEST(isinf) TEST(isfinite) TEST(signbit)
MATHS1(abs, fabs(x))
MATHS1(rsqrt, 1 / sqrt(x))
MATHS1(fract, fmin(x - floor(x), 0x1.FFFFFEp-1f))
MATHS1(sign, (x > 0) - (x < 0))
MATHS1(saturate, fmin(fmax(x, 0.0f), 1.0f))
MATHS1(sinpi, sin(M_PI_F * (x - 2 * rint(x / 2))))
MATHS1(cospi, cos(M_PI_F * (x - 2 * rint(x / 2))))
MATHS2(min, fmin(x, y))
MATHS2(max, fmax(x, y))
MATHS2(powr, pow(x, y))
MATHS2(divide, x / y)
MATHS2(step, y >= x)
MATHS3(fma, __builtin_fmaf(x, y, z))
MATHS3(clamp, fmin(fmax(x, y), z))
MATHS3(mix, x + (y - x) * z)

inline float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
inline float sincos(float x, thread float& cosine) { return cosine = cos(x), sin(x); }

template <class T> constexpr T select(T no, T yes, bool which) { return which ? yes : no; }

template <class T, int N, int... I>
constexpr vec<T, N> select(vec<T, N> no, vec<T, N> yes, vec<bool, N, sim::Indices<int, I...>> which) {
  return {(which[I] ? yes[I] : no[I])...};
}

template <class T, int N, int... I>
constexpr enable_if_t<__is_floating_point(T), T> dot(vec<T, N, sim::Indices<int, I...>> a, vec<T, N> b) {
  return (... + (a[I] * b[I]));
}

template <int N, int... I>
constexpr bool any(vec<bool, N, sim::Indices<int, I...>> x) { return (x[I] || ...); }
template <int N, int... I>
constexpr bool all(vec<bool, N, sim::Indices<int, I...>> x) { return (x[I] && ...); }

// Around 1, Metal promises the fast logarithms an absolute error of 2^-21 and no more. They are
// also the ones that a bare name means.
#define FAST_LOG(name) \
  MATHS1(name, x < 0.5f || x > 2 ? __builtin_##name##f(x) : rint(__builtin_##name##f(x) * 0x1p20f) * 0x1p-20f)
FAST_LOG(log) FAST_LOG(log2)

namespace precise {
using namespace metal;
LIBM1(log) LIBM1(log2)
}
namespace fast { using namespace metal; }

}  // namespace metal

// Kernels may use these names for their own purposes.
#undef EACH_FLOAT
#undef EACH_INTEGER
#undef ON_VECTOR1
#undef ON_VECTOR2
#undef ON_VECTOR3
#undef FLOAT1
#undef FLOAT2
#undef FLOAT3
#undef FLOAT_TEST
#undef INTEGER1
#undef INTEGER2
#undef INTEGER3
#undef MATHS1
#undef MATHS2
#undef MATHS3
#undef LIBM1
#undef LIBM2
#undef FAST_LOG
#undef TEST
#undef WIDTH
#undef BITS
