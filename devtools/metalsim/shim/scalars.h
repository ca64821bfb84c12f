// Scalar types, their traits and limits.
#pragma once

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define MAXFLOAT FLT_MAX
#define HUGE_VALF INFINITY
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu
#define USHRT_MAX 0xFFFF
#define M_PI_F 3.14159265358979324f
#define M_LN2_F 0.69314718055994531f
#define M_LOG2E_F 1.44269504088896341f
#define M_SQRT1_2_F 0.70710678118654752f

namespace metal {

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool C, class T = void> using enable_if_t = typename enable_if<C, T>::type;

template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool C, class A, class B> using conditional_t = typename conditional<C, A, B>::type;

template <class A, class B> struct is_same { enum : bool { value = __is_same(A, B) }; };
template <class A, class B> constant constexpr bool is_same_v = __is_same(A, B);
template <class T> constant constexpr bool is_integral_v = __is_integral(T);
template <class T> constant constexpr bool is_signed_v = __is_signed(T);

template <class T, size_t N>
struct array {
  T items[N];
  constexpr T& operator[](size_t i) { return items[i]; }
  constexpr const T& operator[](size_t i) const { return items[i]; }
  constexpr T operator[](size_t i) const constant { return items[i]; }
};

}  // namespace metal

namespace sim {

// `Copy()->*x` is x without its address space: a prefix that binds tightly and keeps the type.
struct Copy {};
template <class T> constexpr T operator->*(Copy, T value) { return value; }

}  // namespace sim

template <class To, class From>
constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return __builtin_bit_cast(To, value);
}

// A class, so that it converts implicitly only as Metal's does: from integers, and to float.
// Methods reach every address space but `constant`, for which they are written again.
struct bfloat {
  ushort bits;

  static constexpr ushort nearest(float value) {
    uint wide = __builtin_bit_cast(uint, value);
    return value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }

  bfloat() = default;
  explicit constexpr bfloat(float value) : bits(nearest(value)) {}
  template <class T, metal::enable_if_t<__is_integral(T), int> = 0>
  constexpr bfloat(T value) : bits(nearest(value)) {}
  template <int = 0> constexpr bfloat(constant const bfloat& other) : bits(other.bits) {}
  template <int = 0> constexpr bfloat(const bfloat& other) constant : bits(other.bits) {}

  constexpr operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
  constexpr operator float() const constant { return __builtin_bit_cast(float, uint(bits) << 16); }
  friend constexpr bfloat operator-(bfloat x) { return bfloat(-float(x)); }

  // With a float on either side the built-in operator applies, and gives a float.
  template <class A, class B>
  using Narrow = metal::enable_if_t<
      (__is_same(A, bfloat) || __is_integral(A)) && (__is_same(B, bfloat) || __is_integral(B)), bfloat>;
#define ARITHMETIC(op)                                                                    \
  template <class A, class B>                                                             \
  friend constexpr Narrow<A, B> operator op(A a, B b) { return bfloat(float(a) op float(b)); } \
  bfloat& operator op##=(bfloat other) { return *this = bfloat(float(*this) op float(other)); }
  ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
#undef ARITHMETIC
};

namespace metal {

template <class T>
constant constexpr bool is_floating_point_v = __is_floating_point(T) || __is_same(T, bfloat);

template <class T>
struct numeric_limits {
  static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + __is_signed(T))); }
  static constexpr T min() { return __is_signed(T) ? -max() - 1 : 0; }
  static constexpr T lowest() { return min(); }
};

#define LIMITS(T, largest, smallest, step)                    \
  template <>                                                 \
  struct numeric_limits<T> {                                  \
    static constexpr T max() { return T(largest); }           \
    static constexpr T min() { return T(smallest); }          \
    static constexpr T lowest() { return T(-largest); }       \
    static constexpr T epsilon() { return T(step); }          \
    static constexpr T infinity() { return T(INFINITY); }     \
    static constexpr T quiet_NaN() { return T(NAN); }         \
  };
LIMITS(float, FLT_MAX, FLT_MIN, FLT_EPSILON)
LIMITS(half, 65504.0f, 0x1p-14f, 0x1p-10f)
LIMITS(bfloat, 0x1.FEp127f, FLT_MIN, 0x1p-7f)
#undef LIMITS

}  // namespace metal
