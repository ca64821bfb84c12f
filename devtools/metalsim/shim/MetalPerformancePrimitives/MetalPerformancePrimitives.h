// Metal 4's matmul2d, on cooperative tensors of one simdgroup. Apple leaves their layout to the
// device. Ours is the one that MLX's steel/gemm/nax.h relies on, so it refuses what MLX never does.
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

// One lane's share. It starts uninitialised, as Metal's does.
template <Operand ROLE, class T>
struct CooperativeTensor {
  using Element = T;
  T values[ROLE == Left ? 8 : 16];
  char end;  // the bounds check skips an array that ends its struct

  // The bounds check lets an address lie one past the end.
  T& operator[](ushort index) { return (&values[index + 1])[-1]; }

  // With relaxed precision, a float factor keeps 10 bits.
  void widen(thread float* out) const {
    const uint kept = ROLE != Destination && __is_same(T, float) ? 0xFFFFE000u : ~0u;
    for (uint i = 0; i < sizeof values / sizeof(T); i++)
      out[i] = as_type<float>(as_type<uint>(float(values[i])) & kept);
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
    static_assert(metal::is_floating_point_v<A> && metal::is_floating_point_v<B> && __is_same(C, float),
                  "the simulated matmul2d multiplies floating-point factors into float");
    sim::TensorLane lane = {};
    left.widen(lane.left);
    right.widen(lane.right);
    if (TRAITS & matmul2d_descriptor::Accumulates) sums.widen(lane.sums);
    lane.transposes_right = TRAITS & matmul2d_descriptor::TransposesRight;
    sim::sim_tensor_multiply(&lane, line);
    for (uint i = 0; i < 16; i++) sums.values[i] = lane.sums[i];
  }

 private:
  template <sim::Operand ROLE, class T>
  static sim::CooperativeTensor<ROLE, T> uninitialised() {
    sim::CooperativeTensor<ROLE, T> tensor;
    for (auto& value : tensor.values) value = T(NAN);
    return tensor;
  }
};

}  // namespace mpp::tensor_ops
