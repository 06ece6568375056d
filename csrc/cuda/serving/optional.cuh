// Types and members that differ between a kernel's variants.
#pragma once
#include "common/platform.h"

namespace attnkit {

template <bool kFirst, class First, class Second> struct Selection {
  using Type = First;
};
template <class First, class Second> struct Selection<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Select = typename Selection<kFirst, First, Second>::Type;

// An array in shared memory that some variants do without.
template <class T, int kCount> struct Spares {
  T items[kCount];
  DEVICE T &operator[](int index) { return items[index]; }
};
template <class T> struct Spares<T, 0> {
  DEVICE T &operator[](int) { return *reinterpret_cast<T *>(this); }
};

} // namespace attnkit
