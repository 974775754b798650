// Every kind of `Scaling`, read into one form.
#pragma once

#include "simd/vector.h"

namespace longstride {
namespace {

// weight = (code - zero) * scale + minimum, for a vector of channels.
struct QuantParams {
  Floats scale;
  Floats zero;
  Floats minimum;
};

// The parameters of group `within` of the span whose scaling is at `from`, for the channels from `channel`.
LS_INLINE QuantParams read_params(Layout layout, const uint8_t* from, int within, int channel) {
  const auto half = [=](int field) __attribute__((always_inline)) {
    return load_halves(from + (field * kPanel + channel) * sizeof(Half));
  };
  const auto word = [=](int field) __attribute__((always_inline)) {
    return load<Words>(from + (field * kPanel + channel) * sizeof(uint32_t));
  };
  const Floats middle = splat(float(weight_offset(layout.format)));
  const Floats nothing = splat(-0.0f);  // the one number whose addition changes no bit
  switch (layout.scaling) {
    case Scaling::half:
      return {half(0), middle, nothing};
    case Scaling::single:
      return {Floats(word(0)), middle, nothing};
    case Scaling::half_zero:
      return {half(0), half(1), nothing};
    case Scaling::single_zero:
      return {Floats(word(0)), Floats(word(1)), nothing};
    case Scaling::half_minimum:
      return {half(0), Floats{}, half(1)};
    case Scaling::two_level:
      break;
  }
  // As in GGUF's K-quants. Byte i of the first two words has a and b of group i in its low six bits, and
  // above them the top two bits of those of group 4 + i, whose low four are the third word's nibbles.
  const int shift = within % 4 * 8;
  Words a = word(1) >> shift, b = word(2) >> shift;
  if (within >= 4) {
    const Words nibbles = word(3) >> shift;
    a = (a >> 2 & 48u) | (nibbles & 15u);
    b = (b >> 2 & 48u) | (nibbles >> 4 & 15u);
  }
  return {half(0) * to_floats(Ints(a & 63u)), Floats{}, -(half(1) * to_floats(Ints(b & 63u)))};
}

}  // namespace
}  // namespace longstride
