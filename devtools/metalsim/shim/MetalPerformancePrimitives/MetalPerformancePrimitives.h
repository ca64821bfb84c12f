// Metal 4's matmul2d, on cooperative tensors of one simdgroup. Apple leaves their layout to the
// device. Ours is the one that MLX's steel/gemm/nax.h relies on, so it refuses what MLX never does.
// Int8 has the same, by kernels that were checked on an M5 (oMLX's, and Mininglamp-AI/cider's).
#pragma once
#pragma clang system_header  // so that it may use C++17

#include "../../runtime/tensor_lane.h"

namespace metal {

struct execution_simdgroup {};

template <class T> struct remove_addrspace { using type = T; };
template <class T> struct remove_addrspace<thread T> { using type = T; };
template <class T> using remove_addrspace_t = typename remove_addrspace<T>::type;

}  // namespace metal

namespace sim {

enum Operand { Left, Right, Destination };

#define SIM_UNROLL _Pragma("clang loop unroll(full)")

template <class T> constant constexpr uint bits_cut = __is_same(T, bfloat) ? 16 : 0;

// With relaxed precision, a float factor keeps 10 bits.
inline uint factor_bits(float value) { return as_type<uint>(value) & 0xFFFFE000u; }
inline uint factor_bits(half value) { return as_type<uint>(float(value)); }
inline uint factor_bits(bfloat value) { return value.bits; }

// One lane's share. It starts uninitialised, as Metal's does.
template <Operand ROLE, class T>
struct CooperativeTensor {
  using Element = T;
  T values[ROLE == Left ? 8 : 16];
  char end;  // the bounds check skips an array that ends its struct

  // The bounds check lets an address lie one past the end.
  T& operator[](ushort index) { return (&values[index + 1])[-1]; }

  void put_factor(uint slot) const {
    constexpr uint count = sizeof values / sizeof(T);
    if constexpr (__is_same(T, int8_t)) {
      SIM_UNROLL for (uint i = 0; i < count; i += 4) {
        const uint word = uint(uchar(values[i])) | uint(uchar(values[i + 1])) << 8 |
            uint(uchar(values[i + 2])) << 16 | uint(uchar(values[i + 3])) << 24;
        sim_tensor_put(slot + i / 4, word);
      }
    } else {
      SIM_UNROLL for (uint i = 0; i < count; i++) sim_tensor_put(slot + i, factor_bits(values[i]));
    }
  }
};

}  // namespace sim

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  enum Trait : uint { Known = 1, TransposesRight = 2, Accumulates = 4 };
  uint traits;

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode how = mode::multiply)
      : traits(Known * (m == 16 && n == 32 && k == 16 && !transpose_left && relaxed_precision) |
               TransposesRight * transpose_right | Accumulates * (how != mode::multiply)) {}

  // Metal takes the object itself as a template argument, which C++17 cannot.
  constexpr operator uint() const { return traits; }
};

template <uint TRAITS, class Scope>
struct matmul2d {
  static_assert(TRAITS & matmul2d_descriptor::Known && __is_same(Scope, metal::execution_simdgroup),
                "the only known layout is that of a relaxed 16x32x16 product on one simdgroup");

  template <class A, class B, class C>
  sim::CooperativeTensor<sim::Left, A> get_left_input_cooperative_tensor() const {
    return uninitialised<sim::Left, A>();
  }
  template <class A, class B, class C>
  sim::CooperativeTensor<sim::Right, B> get_right_input_cooperative_tensor() const {
    return uninitialised<sim::Right, B>();
  }
  template <class Left, class Right, class C, class = typename Left::Element, class = typename Right::Element>
  sim::CooperativeTensor<sim::Destination, C> get_destination_cooperative_tensor() const {
    return uninitialised<sim::Destination, C>();
  }

  template <class A, class B, class C>
  void run(thread sim::CooperativeTensor<sim::Left, A>& left,
           thread sim::CooperativeTensor<sim::Right, B>& right,
           thread sim::CooperativeTensor<sim::Destination, C>& sums, SIM_CALL_SITE) const {
    constexpr bool int8 = __is_same(A, int8_t) && __is_same(B, int8_t) && __is_same(C, int);
    static_assert(int8 || (metal::is_floating_point_v<A> && metal::is_floating_point_v<B> && __is_same(C, float)),
                  "the simulated matmul2d multiplies floating-point factors into float, or int8 into int");
    constexpr bool accumulates = TRAITS & matmul2d_descriptor::Accumulates;
    constexpr bool transposes = TRAITS & matmul2d_descriptor::TransposesRight;
    left.put_factor(sim::LeftSlot);
    right.put_factor(sim::RightSlot);
    SIM_UNROLL for (uint i = 0; i < 16; i++)
      sim::sim_tensor_put(sim::SumSlot + i, accumulates ? as_type<uint>(sums.values[i]) : 0);
    if (int8) sim::sim_tensor_multiply_int8(transposes, line);
    else sim::sim_tensor_multiply(transposes, sim::bits_cut<A>, sim::bits_cut<B>, line);
    SIM_UNROLL for (uint i = 0; i < 16; i++)
      sums.values[i] = as_type<C>(sim::sim_tensor_get(sim::SumSlot + i));
  }

 private:
  template <sim::Operand ROLE, class T>
  static sim::CooperativeTensor<ROLE, T> uninitialised() {
    sim::CooperativeTensor<ROLE, T> tensor;
    SIM_UNROLL for (auto& value : tensor.values) value = metal::is_integral_v<T> ? T(0x55) : T(NAN);
    return tensor;
  }
};

}  // namespace mpp::tensor_ops
