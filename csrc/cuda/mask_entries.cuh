// Reads mask tensors of any dtype.
#pragma once
#include "cuda/arguments.cuh"
#include "cuda/instructions.cuh"

namespace attnkit {

struct BoolEntry {
  u8 stored;
  DEVICE float value() const { return 0.0f; }
  DEVICE bool hides() const { return !stored; }
};

struct Float16Entry {
  u16 stored;
  DEVICE float value() const { return Float16::widen(stored); }
  DEVICE bool hides() const { return mask_hides(value(), -65504.0f); }
};

struct BFloat16Entry {
  u16 stored;
  DEVICE float value() const { return BFloat16::widen(stored); }
  DEVICE bool hides() const { return mask_hides(value(), -infinity()); }
};

template <class T> struct WideEntry {
  T stored;
  DEVICE float value() const { return float(stored); }
  DEVICE bool hides() const { return mask_hides(stored, T(-infinity())); }
};

// Calls `visit` with a typed pointer to the entries of a float mask.
template <class Visit> DEVICE void with_float_entries(const Mask &mask, Visit visit) {
  if (mask.type == MaskType::kFloat16)
    visit(static_cast<const Float16Entry *>(mask.entries));
  else if (mask.type == MaskType::kBFloat16)
    visit(static_cast<const BFloat16Entry *>(mask.entries));
  else if (mask.type == MaskType::kFloat32)
    visit(static_cast<const WideEntry<float> *>(mask.entries));
  else
    visit(static_cast<const WideEntry<double> *>(mask.entries));
}

} // namespace attnkit
