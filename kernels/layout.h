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

// A matrix is a run of panels, and a panel a run of groups, so a thread reads one stream.
//   q8    8 steps of [32 channels][4 inputs] bytes, each a code: level + 128
//   q4    8 steps of [16][4] bytes of codes, level + 8: channel c in the low nibble, c + 16 in the high
//   q5    5 planes of [32][4] bytes: the low nibbles of steps 2p and 2p + 1, and then bit s for step s's
//   fifth q6    for each 4 steps, 3 planes of [32][4] bytes: a step in the low six bits, and two of the
//   fourth above bf16  32 inputs of 16 words: channel c in the low half, c + 16 in the high
enum class Format { q8, q4, bf16, q5, q6 };

struct FormatTraits {
  const char* name;
  int bits;      // of a weight's code
  bool integer;  // codes are levels, with a `Scaling`, and multiply int8 activations
  bool rounds;   // our quantiser writes it, so users may ask for it. The others only hold imported schemes
};

// The one table of weight formats, in the enum's order. Python reads it too. Code that differs by format
// switches with no default or goes through `with_format`, so a new one does not build until all handle it.
constexpr FormatTraits kFormats[] = {{"q8", 8, true, true},
                                     {"q4", 4, true, true},
                                     {"bf16", 16, false, true},
                                     {"q5", 5, true, false},
                                     {"q6", 6, true, false}};

LS_INLINE constexpr FormatTraits traits(Format format) { return kFormats[int(format)]; }
LS_INLINE constexpr int value_bytes(Format format) { return kPanel * kGroup * traits(format).bits / 8; }
LS_INLINE constexpr int weight_offset(Format format) { return 1 << (traits(format).bits - 1); }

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
  }
  __builtin_unreachable();
}

// The bits of one weight among a group's `values`.
LS_INLINE constexpr uint32_t code_at(Format format, const uint8_t* values, int channel, int input) {
  const int step = input / kStep, i = input % kStep;
  const uint8_t* planes = values + channel * kStep + i;
  switch (format) {
    case Format::q8:
      return planes[step * 128];
    case Format::q4:
      return values[step * 64 + channel % 16 * kStep + i] >> (channel / 16 * 4) & 15;
    case Format::q5:
      return (planes[step / 2 * 128] >> step % 2 * 4 & 15) | (planes[512] >> step & 1) << 4;
    case Format::q6:
      planes += step / 4 * 384;
      if (step % 4 < 3) return planes[step % 4 * 128] & 63;
      return planes[0] >> 6 | planes[128] >> 6 << 2 | planes[256] >> 6 << 4;
    case Format::bf16:
      values += input * kLine + channel % 16 * 4 + channel / 16 * 2;
      return values[0] | values[1] << 8;
  }
  __builtin_unreachable();
}

// What turns codes into weights. Our own quantiser writes `half`; the others hold imported schemes exactly.
enum class Scaling {
  half,          // scale * level
  single,        // the same, with a float32 scale
  half_zero,     // scale * (code - zero)
  single_zero,   // the same, with both in float32
  half_minimum,  // scale * code + minimum
  two_level,     // unit * a * code - minimum_unit * b: two halves, and three words of a 6-bit a and b a group
  two_level_signed,  // unit * a * level: a half, and four words of a signed byte a for each half of a group
};

// The two-level scalings are those of GGUF's K-quants, and each covers one superblock.
constexpr int kSuperGroups = 8;
constexpr int kSuperblock = kSuperGroups * kGroup;

// `span` groups share their scaling, which follows the first of them: each half for all 32 channels, and
// then each word.
struct Layout {
  LS_INLINE constexpr Layout(Format format, Scaling scaling = Scaling::half, int span = 1)
      : format(format), scaling(scaling), span(span) {}

  LS_INLINE constexpr bool plain() const { return scaling == Scaling::half && span == 1; }
  LS_INLINE constexpr bool superblocks() const {
    return scaling == Scaling::two_level || scaling == Scaling::two_level_signed;
  }
  // Whether the kernels multiply this combination.
  LS_INLINE constexpr bool exists() const {
    if (superblocks() && span != kSuperGroups) return false;
    switch (format) {
      case Format::q8:
        return !superblocks();
      case Format::q4:
        return scaling != Scaling::two_level_signed;
      case Format::q5:
        return scaling == Scaling::two_level;
      case Format::q6:
        return scaling == Scaling::two_level_signed;
      case Format::bf16:
        return plain();
    }
    return false;
  }
  LS_INLINE constexpr bool has_offsets() const {
    return scaling != Scaling::half && scaling != Scaling::single && scaling != Scaling::two_level_signed;
  }
  LS_INLINE constexpr int halves() const {
    if (!traits(format).integer || scaling == Scaling::single || scaling == Scaling::single_zero) return 0;
    return has_offsets() ? 2 : 1;
  }
  LS_INLINE constexpr int words() const {
    if (superblocks()) return has_offsets() ? 3 : 4;
    return scaling == Scaling::single ? 1 : scaling == Scaling::single_zero ? 2 : 0;
  }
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

// One superblock of one row's activations. A block of rows is stored [superblock][row].
//
// One scale serves all 256 values, so a K-quant's inner scales can be applied in integers. It is chosen so
// that in each 16 values the magnitudes of the four even pairs sum to at most 511, and so do those of the
// four odd pairs. Then a dot product with 16 codes of q5 or levels of q6, or 32 codes of q4, fits an int16.
struct SuperActivations {
  int8_t values[kSuperblock];
  int16_t starts[16][2];       // for each 16 values: -32 * their sum, which cancels q6's offset, and then 0
  int16_t sums[kSuperGroups];  // of groups 0, 2, 1, 3, 4, 6, 5, 7: they multiply the minimums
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
