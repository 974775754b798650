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

// The numbers in a span's scaling, for the vector of channels from `channel`.
struct ScalingFields {
  LS_INLINE Floats half(int field) const {
    return load_halves(from + (field * kPanel + channel) * sizeof(Half));
  }
  LS_INLINE Words word(int field) const {
    return load<Words>(from + halves * kPanel * sizeof(Half) + (field * kPanel + channel) * sizeof(uint32_t));
  }
  // The a (field 0) or b (field 1) of `Scaling::two_level`, a byte for each of the first or last four groups.
  // As in GGUF, byte i of the field's word has that of group i in its low six bits, and above them the top
  // two bits of that of group 4 + i, whose low four are a nibble of the third word.
  LS_INLINE Words six_bits(int field, bool last_four) const {
    if (!last_four) return word(field) & 0x3F3F3F3Fu;
    return (word(field) >> 2 & 0x30303030u) | (word(2) >> 4 * field & 0x0F0F0F0Fu);
  }
  // The a (field 0) or b (field 1) of `Scaling::two_level_nibbles`, a byte for each of four halves of groups.
  LS_INLINE Words nibbles(int field, int four) const { return word(four) >> 4 * field & 0x0F0F0F0Fu; }

  const uint8_t* from;
  int channel;
  int halves;
};

// The parameters of input `input` of the span whose scaling is at `from`, for the channels from `channel`.
LS_INLINE QuantParams read_params(Layout layout, const uint8_t* from, int input, int channel) {
  const ScalingFields fields{from, channel, layout.halves()};
  const Floats middle = splat(float(weight_offset(layout.format)));
  const Floats nothing = splat(-0.0f);  // the one number whose addition changes no bit
  const auto byte = [](Words bytes, int which)
                        LS_LAMBDA { return to_floats(Ints(bytes << (24 - which % 4 * 8)) >> 24); };
  switch (const int group = input / kGroup; layout.scaling) {
    case Scaling::half:
      return {fields.half(0), middle, nothing};
    case Scaling::single:
      return {Floats(fields.word(0)), middle, nothing};
    case Scaling::half_zero:
      return {fields.half(0), fields.half(1), nothing};
    case Scaling::single_zero:
      return {Floats(fields.word(0)), Floats(fields.word(1)), nothing};
    case Scaling::half_minimum:
      return {fields.half(0), Floats{}, fields.half(1)};
    case Scaling::two_level:
      return {fields.half(0) * byte(fields.six_bits(0, group >= 4), group), Floats{},
              -(fields.half(1) * byte(fields.six_bits(1, group >= 4), group))};
    case Scaling::two_level_signed:
      return {fields.half(0) * byte(fields.word(input / 64), input / 16), middle, nothing};
    case Scaling::two_level_nibbles:
      return {fields.half(0) * byte(fields.nibbles(0, input / 64), input / 16), Floats{},
              -(fields.half(1) * byte(fields.nibbles(1, input / 64), input / 16))};
    case Scaling::two_level_groups:
      return {fields.half(0) * byte(fields.word(group / 4), group), middle, nothing};
    case Scaling::exponent: {
      // As a float's exponent field, e means 2^(e - 127). Only 2^-127 is subnormal, and has other bits.
      const Ints bits = Ints(fields.word(0) >> group * 8 << 24 >> 1);
      return {Floats(max(bits, Ints{} + 0x00400000)) * 0.5f, middle, nothing};
    }
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace longstride
