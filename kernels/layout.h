// How weights, activations and cached keys lie in memory. The same on every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

// Kernels are compiled once per instruction set. Whatever they share must be inlined, or the linker
// could keep the AVX-512 copy of a function for every caller.
#define LS_INLINE inline __attribute__((always_inline))
#define LS_LAMBDA __attribute__((always_inline))
#define LS_ROLLED _Pragma("GCC unroll 1")
#define LS_UNROLL _Pragma("GCC unroll 32")

namespace longstride {

using Half = uint16_t;  // the bits of an IEEE binary16

constexpr int kLine = 64;       // bytes in a cache line
constexpr int kPanel = 32;      // output channels packed together: two AVX-512 vectors of sums
constexpr int kGroup = 32;      // inputs that share a scale
constexpr int kStep = 4;        // inputs that one byte dot product consumes per channel
constexpr int kRowBlock = 64;   // rows multiplied together: their sums, 8 KB, stay in L1
constexpr int kPageSlots = 32;  // tokens in a cache page: a lane per key fills one panel
constexpr int kSteps = kGroup / kStep;

enum class Dtype { f32, f16, bf16 };

template <class T>
LS_INLINE constexpr T ceil_div(T n, T unit) {
  return (n + unit - 1) / unit;
}
template <class T>
LS_INLINE constexpr T round_up(T n, T unit) {
  return ceil_div(n, unit) * unit;
}

// What turns codes into weights. Our own quantiser writes `half`; the others hold imported schemes exactly.
enum class Scaling {
  half,               // scale * level
  single,             // the same, with a float32 scale
  half_zero,          // scale * (code - zero)
  single_zero,        // the same, with both in float32
  half_minimum,       // scale * code + minimum
  two_level,          // unit * a * code - minimum_unit * b, with a 6-bit a and b for each group
  two_level_signed,   // unit * a * level, with a signed byte a for each half of a group
  two_level_nibbles,  // as two_level, with a byte for each half of a group: a in its low nibble, b above
  two_level_groups,   // unit * a * level, with a signed byte a for each group
  exponent,           // 2^(e - 128) * level, with a byte e for each group
};

// The two-level scalings are those of GGUF's K-quants and IQ4_XS, and each covers one superblock.
constexpr int kSuperGroups = 8;
constexpr int kSuperblock = kSuperGroups * kGroup;

struct ScalingTraits {
  const char* name;
  int halves;    // the 16-bit floats of one channel and span
  int words;     // its 32-bit words, which hold every other number
  bool offsets;  // whether level 0 may be a weight other than 0
  int span;      // the groups that it covers, or 0 for any number
};

// In the enum's order. Python reads it too.
constexpr ScalingTraits kScalings[] = {{"half", 1, 0, false, 0},
                                       {"single", 0, 1, false, 0},
                                       {"half_zero", 2, 0, true, 0},
                                       {"single_zero", 0, 2, true, 0},
                                       {"half_minimum", 2, 0, true, 0},
                                       {"two_level", 2, 3, true, kSuperGroups},
                                       {"two_level_signed", 1, 4, false, kSuperGroups},
                                       {"two_level_nibbles", 2, 4, true, kSuperGroups},
                                       {"two_level_groups", 1, 2, false, kSuperGroups},
                                       {"exponent", 0, 1, false, 4}};

LS_INLINE constexpr ScalingTraits traits(Scaling scaling) { return kScalings[int(scaling)]; }

// A set of scalings.
struct Scalings {
  template <class... Each>
  LS_INLINE constexpr Scalings(Each... each) : mask((0u | ... | (1u << int(each)))) {}

  LS_INLINE constexpr bool has(Scaling scaling) const { return mask >> int(scaling) & 1; }
  LS_INLINE constexpr bool empty() const { return mask == 0; }
  LS_INLINE constexpr Scaling last() const { return Scaling(31 - __builtin_clz(mask)); }

  uint32_t mask;
};

constexpr Scalings kFloatScalings{Scaling::half, Scaling::single, Scaling::half_zero, Scaling::single_zero,
                                  Scaling::half_minimum};

// A matrix is a run of panels, and a panel a run of groups, so a thread reads one stream. A group is made of
// planes of [32 channels][4 inputs] bytes, and has 8 steps of 4 inputs. A code is its level plus half its
// range.
//   q8    a plane for each step
//   q4    half a plane for each step: channel c in the low nibble, c + 16 in the high
//   q5    4 planes with the low nibbles of steps 2p and 2p + 1, and one whose bit s is step s's fifth
//   q6    for each 4 steps, 3 planes: a step in the low six bits, and two bits of the fourth above
//   q2    2 planes of four steps each, from the low bits up
//   q3    3 planes with steps 2p and 2p + 1 in the low six bits. Step 6 has the top two bits of plane 0 and
//         then bit 6 of plane 2; step 7 has those of plane 1, and bit 7
//   iq4   as q4, but a nibble picks a level from a table
//   fp4   the same, with another table
//   bf16  32 inputs of 16 words: channel c in the low half, c + 16 in the high
enum class Format { q8, q4, bf16, q5, q6, q2, q3, iq4, fp4 };

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // E2M1, doubled

struct FormatTraits {
  const char* name;
  int bits;      // that a weight takes
  bool integer;  // weights are levels, with a `Scaling`, and multiply int8 activations
  bool rounds;   // our quantiser writes it, so users may ask for it. The others only hold imported schemes
  Scalings by_group;       // those with which it multiplies `Activations`
  Scalings by_superblock;  // the one, if any, with which it multiplies `SuperActivations`
  int code_bits = bits;    // of the code that is multiplied, after any table
  const int8_t* levels = nullptr;
};

// The one table of weight formats, in the enum's order. Python reads it too. Code that differs by format
// switches with no default or goes through `with_format`, so a new one does not build until all handle it.
// iq4's levels fill a byte, which is too much for the bounds of `SuperActivations`.
constexpr FormatTraits kFormats[] = {
    {"q8", 8, true, true, kFloatScalings, {}},
    {"q4", 4, true, true, kFloatScalings, {Scaling::two_level}},
    {"bf16", 16, false, true, {}, {}},
    {"q5", 5, true, false, {Scaling::half, Scaling::half_minimum}, {Scaling::two_level}},
    {"q6", 6, true, false, {}, {Scaling::two_level_signed}},
    {"q2", 2, true, false, {}, {Scaling::two_level_nibbles}},
    {"q3", 3, true, false, {}, {Scaling::two_level_signed}},
    {"iq4", 4, true, false, {Scaling::half, Scaling::two_level_groups}, {}, 8, kIq4Levels},
    {"fp4", 4, true, false, {Scaling::exponent}, {}, 5, kFp4Levels}};

LS_INLINE constexpr const FormatTraits& traits(Format format) { return kFormats[int(format)]; }
LS_INLINE constexpr int value_bytes(Format format) { return kPanel * kGroup * traits(format).bits / 8; }
LS_INLINE constexpr int weight_offset(Format format) { return 1 << (traits(format).code_bits - 1); }

// Returns visit.operator()<format>(), for code that is compiled once for each format.
template <class Visit>
LS_INLINE auto with_format(Format format, Visit visit) {
  switch (format) {
    case Format::q8:
      return visit.template operator()<Format::q8>();
    case Format::q4:
      return visit.template operator()<Format::q4>();
    case Format::bf16:
      return visit.template operator()<Format::bf16>();
    case Format::q5:
      return visit.template operator()<Format::q5>();
    case Format::q6:
      return visit.template operator()<Format::q6>();
    case Format::q2:
      return visit.template operator()<Format::q2>();
    case Format::q3:
      return visit.template operator()<Format::q3>();
    case Format::iq4:
      return visit.template operator()<Format::iq4>();
    case Format::fp4:
      return visit.template operator()<Format::fp4>();
  }
  __builtin_unreachable();
}

// The code of one weight among a group's `values`, or the bits of a bfloat16.
LS_INLINE constexpr uint32_t code_at(Format format, const uint8_t* values, int channel, int input) {
  const int step = input / kStep, i = input % kStep;
  const uint8_t* planes = values + channel * kStep + i;
  switch (format) {
    case Format::q8:
      return planes[step * 128];
    case Format::q4:
    case Format::iq4:
    case Format::fp4: {
      const int nibble = values[step * 64 + channel % 16 * kStep + i] >> (channel / 16 * 4) & 15;
      return format == Format::q4 ? nibble : traits(format).levels[nibble] + weight_offset(format);
    }
    case Format::q5:
      return (planes[step / 2 * 128] >> step % 2 * 4 & 15) | (planes[512] >> step & 1) << 4;
    case Format::q6:
      planes += step / 4 * 384;
      if (step % 4 < 3) return planes[step % 4 * 128] & 63;
      return planes[0] >> 6 | planes[128] >> 6 << 2 | planes[256] >> 6 << 4;
    case Format::q2:
      return planes[step / 4 * 128] >> step % 4 * 2 & 3;
    case Format::q3:
      if (step < 6) return planes[step / 2 * 128] >> step % 2 * 3 & 7;
      return planes[step % 2 * 128] >> 6 | (planes[256] >> step & 1) << 2;
    case Format::bf16:
      values += input * kLine + channel % 16 * 4 + channel / 16 * 2;
      return values[0] | values[1] << 8;
  }
  __builtin_unreachable();
}

// `span` groups share their scaling, which follows the first of them: each half for all 32 channels, and
// then each word.
struct Layout {
  LS_INLINE constexpr Layout(Format format, Scaling scaling = Scaling::half, int span = 1)
      : format(format), scaling(scaling), span(span) {}

  LS_INLINE constexpr bool plain() const { return scaling == Scaling::half && span == 1; }
  LS_INLINE constexpr bool superblocks() const { return traits(format).by_superblock.has(scaling); }
  // Whether the kernels multiply this combination.
  LS_INLINE constexpr bool exists() const {
    if (!traits(format).integer) return plain();
    if (!superblocks() && !traits(format).by_group.has(scaling)) return false;
    return traits(scaling).span ? span == traits(scaling).span : span == 1 || traits(format).rounds;
  }
  LS_INLINE constexpr bool has_offsets() const { return traits(scaling).offsets; }
  LS_INLINE constexpr int halves() const { return traits(format).integer ? traits(scaling).halves : 0; }
  LS_INLINE constexpr int words() const { return traits(scaling).words; }
  LS_INLINE constexpr int scaling_bytes() const { return kPanel * (2 * halves() + 4 * words()); }

  // Bytes from the start of a panel. The group after the last gives the panel's size.
  LS_INLINE constexpr size_t values_at(int group) const {
    return size_t(group) * value_bytes(format) + size_t(ceil_div(group, span)) * scaling_bytes();
  }
  LS_INLINE constexpr size_t scaling_at(int group) const {
    return values_at(group - group % span) + value_bytes(format);
  }

  Format format;
  Scaling scaling;
  int span;
};

LS_INLINE constexpr int group_bytes(Format format) { return int(Layout(format).values_at(1)); }

// One group of one row's activations. A block of rows is stored [group][row].
//
// The scale is chosen so that byte products can be added in 16 bits with no loss, which is 1.4 times
// faster on AVX2 and raises q8's KL divergence by a seventh:
//   - the two values of a pair (2i, 2i + 1) sum to at most 128, so vpmaddubsw cannot saturate;
//   - in each half of the group, the magnitudes of the four even pairs sum to at most 255, and so do
//     those of the four odd pairs: times a signed weight, that fits an int16.
struct Activations {
  int8_t values[kGroup];
  int16_t lane_starts[2][2];  // [half][even or odd pairs]: -offset * their sum
  int32_t start;              // -offset * the sum of all values: cancels the weights' offset
  float scale;
};

// The layout in which a format multiplies `SuperActivations`. It must have one.
LS_INLINE constexpr Layout super_layout(Format format) {
  return {format, traits(format).by_superblock.last(), kSuperGroups};
}
// The runs of inputs in its superblock that each have an inner scale: groups, or their halves.
LS_INLINE constexpr int inner_scales(Format format) {
  return super_layout(format).scaling == Scaling::two_level ? kSuperGroups : 2 * kSuperGroups;
}

// One superblock of one row's activations. A block of rows is stored [superblock][row].
//
// One scale serves all 256 values, so a K-quant's inner scales can be applied in integers. It is chosen so
// that in each 16 values the magnitudes of the four even pairs sum to at most 511, and so do those of the
// four odd pairs. Then a dot product with 16 codes of up to 5 bits, 16 levels of q6 or 32 codes of q4 fits an
// int16.
struct SuperActivations {
  int8_t values[kSuperblock];
  int16_t starts[16][2];  // for each 16 values: -offset * their sum, which cancels the weights' offset, and
                          // then 0
  int16_t sums[16];  // of each run of values that shares a minimum, in the order 0, 2, 1, 3, 4, 6, 5, 7, ...
  float scale;
};

// How one head's part of a page holds its keys and values. Both are shaped like panels of weights, so a lane
// is one output of a product: a slot for keys, a dimension for values.
//   f16  keys as [dimension][slot], then values as [block of 32 dimensions][slot][32]
//   q8   32 key scales and 32 value scales, as floats; keys as [4 dimensions][slot][4], each level + 128;
//        values as [block of 32 dimensions][4 slots][32][4], each a signed level
enum class KvFormat { q8, f16 };

constexpr int kKvScaleBytes = 2 * kPageSlots * sizeof(float);
constexpr int kKvBlockBytes = kPageSlots * kGroup;  // of q8 keys or values: 32 dimensions of every slot

LS_INLINE constexpr size_t key_halves(int head_size) { return size_t(head_size) * kPageSlots; }
LS_INLINE constexpr size_t head_bytes(KvFormat format, int head_size) {
  const size_t padded = size_t(round_up(head_size, kPanel)) * kPageSlots;
  return format == KvFormat::q8 ? kKvScaleBytes + 2 * padded
                                : (key_halves(head_size) + padded) * sizeof(Half);
}

// 32 dimensions of a query, for q8 keys. As with `Activations`, the scales are chosen so that AVX2 adds
// products exactly in 16 bits, here for a whole group:
//   - the two values of a pair (2i, 2i + 1) sum to at most 128;
//   - the eight even pairs have a Euclidean norm of at most 172, and those of a key at most 190, so their dot
//     product fits an int16. So does that of the odd pairs.
// For values, each half of a page's weights sums to at most 258, which times a level of 127 fits too.
struct QueryGroup {
  int8_t values[kGroup];
  int16_t lane_starts[2];  // [even or odd pairs]: -128 * their sum
  int32_t start;           // -128 * the sum of all values
};

}  // namespace longstride
