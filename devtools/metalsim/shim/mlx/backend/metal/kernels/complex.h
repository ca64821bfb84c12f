// Stands in for MLX's header, with just enough for its utils.h to compile.
#pragma once

template <class T>
struct complex_t {
  T real, imag;
  constexpr complex_t(T real, T imag) : real(real), imag(imag) {}
};
using complex64_t = complex_t<float>;
