// What the integer matrix products share: reading codes, the inner loop of a tile, and prefetching.
#pragma once

#include "ops/tile.h"

// Builds that only test the logic keep tiles out of line, which halves the time to compile them.
#if defined(LONGSTRIDE_SANITIZE) || defined(LONGSTRIDE_EMULATE_AVX512) || defined(LONGSTRIDE_EMULATE_AVX_VNNI)
#define LS_TILE __attribute__((noinline))
#else
#define LS_TILE LS_INLINE
#endif

namespace longstride {
namespace {

using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));

constexpr int kPlaneBytes = kPanel * kStep;
constexpr int kUnpackedBytes = kPanel * kGroup;  // a group with a byte for each code, laid out as in q8

// The code of each of a format's levels, repeated to fill a vector.
template <Format kFormat>
constexpr auto kCodeTable = [] {
  struct {
    uint8_t codes[sizeof(Words)];
  } table{};
  for (size_t i = 0; i < sizeof table; ++i) {
    table.codes[i] = uint8_t(traits(kFormat).levels[i % 16] + weight_offset(kFormat));
  }
  return table;
}();

// One step of vector v's channels, with a byte for each code. `code_at` does the same for one code.
// Codes of 8 bits have the bits of `flip` inverted.
template <Format kFormat>
LS_INLINE Words read_codes(const uint8_t* values, int step, int v, uint32_t flip = 0) {
  const auto plane = [=](int index)
                         LS_LAMBDA { return load<Words>(values + index * kPlaneBytes + v * kLanes * kStep); };
  const auto nibbles = [](Words bytes, bool high)
                           LS_LAMBDA { return high ? Words(Bytes(bytes) >> 4) : bytes & 0x0F0F0F0Fu; };
  if constexpr (kFormat == Format::q8) {
    return plane(step) ^ flip;
  } else if constexpr (traits(kFormat).bits == 4) {
    constexpr int kHalf = kPanelVectors / 2;
    const Words stored =
        nibbles(load<Words>(values + step * kPlaneBytes / 2 + v % kHalf * kLanes * kStep), v >= kHalf);
    if constexpr (kFormat == Format::q4) {
      return stored;
    } else {
      return look_up(load<Words>(&kCodeTable<kFormat>) ^ flip, stored);
    }
  } else if constexpr (kFormat == Format::q2) {
    return plane(step / 4) >> step % 4 * 2 & 0x03030303u;
  } else if constexpr (kFormat == Format::q3) {
    if (step < 6) return plane(step / 2) >> step % 2 * 3 & 0x07070707u;
    return Words(Bytes(plane(step % 2)) >> 6) | (plane(2) >> (step - 2) & 0x04040404u);
  } else if constexpr (kFormat == Format::q5) {
    const Words fifths = step < 4 ? plane(4) << (4 - step) : plane(4) >> (step - 4);
    return nibbles(plane(step / 2), step % 2) | (fifths & 0x10101010u);
  } else {
    static_assert(kFormat == Format::q6);
    const int first = step / 4 * 3;
    if (step % 4 < 3) return plane(first + step % 4) & 0x3F3F3F3Fu;
    return (plane(first) >> 6 & 0x03030303u) | (plane(first + 1) >> 4 & 0x0C0C0C0Cu) |
           (plane(first + 2) >> 2 & 0x30303030u);
  }
}

template <Format kFormat>
LS_INLINE void unpack_codes(const uint8_t* __restrict values, uint8_t* __restrict bytes) {
  for (int v = 0; v < kPanelVectors / 2; ++v, values += kLanes * kStep, bytes += kLanes * kStep) {
    LS_UNROLL for (int step = 0; step < kSteps; ++step) {
      store(bytes + step * kPlaneBytes, read_codes<kFormat>(values, step, 0));
      store(bytes + step * kPlaneBytes + kPlaneBytes / 2,
            read_codes<kFormat>(values, step, kPanelVectors / 2));
    }
  }
}

// A tile takes its vectors in equal runs from the two halves of a panel, whose channels share q4's bytes.
// Tiles that are narrower than the panel start at every kVectors / 2 vectors of the first half.
template <int kVectors>
LS_INLINE constexpr int tile_vector(int i) {
  return i % (kVectors / 2) + i / (kVectors / 2) * (kPanelVectors / 2);
}

// Holds a vector in memory here, which leaves the registers to the dot products.
template <class Vector>
LS_INLINE void spill(Vector& x) {
  asm volatile("" : "+m"(x));
}

// Adds steps [first, first + count) of a group to a tile's dot products. `inputs(row)` is the row's group.
template <Format kStored, int kRows, int kVectors, class Inputs>
LS_INLINE void add_steps(Ints (&dots)[kRows][kVectors], const uint8_t* values, int first, int count,
                         Inputs inputs, uint32_t flip = 0) {
  LS_UNROLL for (int i = 0; i < count; ++i) {
    Words codes[kVectors];
    LS_UNROLL for (int v = 0; v < kVectors; ++v) {
      codes[v] = read_codes<kStored>(values, first + i, tile_vector<kVectors>(v), flip);
      Dots::hold(codes[v]);
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) Dots::add(dots[r], codes, inputs(r), first + i);
  }
}

// While one window of weights is multiplied, the next is prefetched into L2 as interleaved runs. On Zen 3
// each run sets off a hardware prefetcher of its own, and four are 15% faster than one. On Zen 4, which
// stands for AVX-512, one is faster: by 2 to 4%, and by 10% for a single row of q8.
constexpr int kWindowGroups = 64;  // 70 KB in q8: two windows fit the smallest L2
constexpr int kRuns = kLanes == 16 ? 1 : 4;

// Prefetches a window a share at a time: a burst would fill the miss queue and stall the arithmetic behind
// it.
struct Prefetcher {
  // Moves each run on by `bytes`.
  LS_INLINE void advance(int bytes) {
    for (due += bytes; at < due; at += kLine) {
      LS_UNROLL for (int r = 0; r < kRuns; ++r) __builtin_prefetch(at + r * run, 0, 2);
      asm("" : "+r"(at));  // or the compiler works out its last value a second time
    }
  }

  // The same with no branch, for at most kMost bytes. It may ask for a line twice.
  template <int kMost>
  LS_INLINE void advance_within(int bytes) {
    LS_UNROLL for (int line = 0; line < kMost; line += kLine) {
      LS_UNROLL for (int r = 0; r < kRuns; ++r) __builtin_prefetch(due + line + r * run, 0, 2);
    }
    due += bytes;
  }

  const uint8_t* at;
  const uint8_t* due;
  ptrdiff_t run;
};

// Calls multiply(first group, groups, prefetcher) for each window of a panel, whose groups take `bytes` on
// average. Windows hold whole superblocks.
template <class Multiply>
LS_INLINE void for_windows(const uint8_t* panel, int groups, int bytes, const uint8_t* next_panel,
                           Multiply multiply) {
  const int window = round_up(ceil_div(groups, ceil_div(groups, kWindowGroups)), kSuperGroups);
  for (int g = 0; g < groups; g += window) {
    const int count = min(window, groups - g);
    const uint8_t* ahead =
        g + window < groups ? panel + size_t(min(g + window, groups - window)) * bytes : next_panel;
    multiply(g, count, Prefetcher{ahead, ahead, ptrdiff_t{count} * (bytes / kRuns)});
  }
}

LS_INLINE void copy_totals(const float* totals, int rows, float* out, size_t out_stride) {
  for (int row = 0; row < rows; ++row) {
    LS_UNROLL for (int c = 0; c < kPanel; c += kLanes)
        store(out + row * out_stride + c, load(totals + row * kPanel + c));
  }
}

}  // namespace
}  // namespace longstride
