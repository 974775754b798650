// Moves a quantised checkpoint's bits into panels. Nothing is computed, so one version serves every
// processor.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "runtime/matrix.h"
#include "runtime/require.h"

namespace longstride {
namespace {

// Turns [channel][`count` fields] into [field][32 channels]. Other channels are left as they are.
template <class Field>
void transpose(const uint8_t* from, size_t row_bytes, int rows, size_t count, void* to) {
  constexpr size_t kEach = kLine / sizeof(Field);  // rows may all fall in one cache set: read each line once
  for (size_t first = 0; first < count; first += kEach) {
    for (int c = 0; c < rows; ++c) {
      for (size_t i = first; i < std::min(count, first + kEach); ++i) {
        std::memcpy(static_cast<Field*>(to) + i * kPanel + c, from + c * row_bytes + i * sizeof(Field),
                    sizeof(Field));
      }
    }
  }
}

// Gives each channel a word with numbers [first, first + 4) of `fields`, a byte each, or 0 past their end.
// `words` is [word of a row][32 channels], with one word to spare.
void read_four(const std::vector<BitField>& fields, int shift, int bits, const uint32_t* words, size_t first,
               uint32_t* __restrict out) {
  constexpr uint32_t kEachByte = 0x01010101u;
  const int count = int(std::clamp<ptrdiff_t>(fields[0].positions.size() - first, 0, 4));
  std::fill_n(out, kPanel, 0);
  if (count == 0) return;
  int below = 0;
  for (const BitField& field : fields) {
    const int32_t* at = &field.positions[first];
    const uint32_t mask = (1u << field.bits) - 1;
    // GGUF keeps neighbours in neighbouring bytes, so four can move at once.
    if (count == 4 && at[1] - at[0] == 8 && at[2] - at[1] == 8 && at[3] - at[2] == 8) {
      const uint32_t* word = words + size_t(at[0] / 32) * kPanel;
      const int bit = at[0] % 32;
      for (int c = 0; c < kPanel; ++c) {
        out[c] |= ((word[c] >> bit | word[kPanel + c] << 1 << (31 - bit)) & mask * kEachByte) << below;
      }
    } else {
      for (int i = 0; i < count; ++i) {
        const uint32_t* word = words + size_t(at[i] / 32) * kPanel;
        for (int c = 0; c < kPanel; ++c) out[c] |= (word[c] >> at[i] % 32 & mask) << (8 * i + below);
      }
    }
    below += field.bits;
  }
  if (shift == 0) return;
  const uint32_t added = uint8_t(shift) * kEachByte, kept = ((1u << bits) - 1) * kEachByte >> 8 * (4 - count);
  for (int c = 0; c < kPanel; ++c) {  // the top bits are added apart, so that no byte carries into the next
    out[c] = (((out[c] & 0x7F7F7F7Fu) + (added & 0x7F7F7F7Fu)) ^ ((out[c] ^ added) & 0x80808080u)) & kept;
  }
}

// Writes the scaling of one span, as `Layout` describes it.
void read_scaling(const InlineScaling& source, Layout layout, const uint32_t* words, size_t span,
                  uint8_t* to) {
  for (int i = 0; i < layout.halves(); ++i, to += kPanel * sizeof(Half)) {
    const int32_t at = source.halves[span * layout.halves() + i];
    Half halves[kPanel];
    for (int c = 0; c < kPanel; ++c) halves[c] = Half(words[size_t(at / 32) * kPanel + c] >> at % 32);
    std::memcpy(to, halves, sizeof halves);
  }
  for (int i = 0; i < layout.words(); ++i, to += kPanel * sizeof(uint32_t)) {
    uint32_t four[kPanel];
    read_four(source.fields, source.shift, 8, words, (span * layout.words() + i) * 4, four);
    std::memcpy(to, four, sizeof four);
  }
}

template <class Number, class Test>
bool any_is(const uint8_t* from, int count, Test test) {
  Number found = 0;
  for (int i = 0; i < count; ++i) {
    Number x;
    std::memcpy(&x, from + i * sizeof x, sizeof x);
    found |= Number(test(x));
  }
  return found;
}

// Whether every float in a span's scaling is finite, and within a half's range, far above any real scale.
bool is_sound(Layout layout, const uint8_t* scaling) {
  if (layout.scaling == Scaling::exponent) {
    return !any_is<uint8_t>(scaling, layout.scaling_bytes(), [](uint8_t e) { return e - 128 > 15; });
  }
  if (layout.halves() == 0) {
    return !any_is<uint32_t>(scaling, layout.words() * kPanel, [](uint32_t x) {
      return (x & 0x7FFFFFFFu) > std::bit_cast<uint32_t>(65504.0f);
    });
  }
  return !any_is<Half>(scaling, layout.halves() * kPanel, [](Half x) { return (x & 0x7C00) == 0x7C00; });
}

// Requires `count` numbers of at most `bits` bits in all, within rows of `row_bytes`.
void require_fields(const std::vector<BitField>& fields, size_t count, int bits, size_t row_bytes) {
  require(!fields.empty() || count == 0, "the codes have no bits");
  for (const BitField& field : fields) {
    require(field.bits > 0 && field.bits <= bits, "the codes do not fit the format");
    bits -= field.bits;
    const auto inside = [&](int32_t at) {
      return at >= 0 && at % 32 + field.bits <= 32 && size_t(at) + field.bits <= 8 * row_bytes;
    };
    require(field.positions.size() == count && std::ranges::all_of(field.positions, inside),
            "a code lies outside its row, or across two words");
  }
}

// Lays out a group's codes as layout.h describes.
void store_codes(const uint32_t (&steps)[kSteps][kPanel], Format format, uint8_t* to) {
  uint32_t planes[kSteps][kPanel] = {};
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t* codes = steps[step];
    switch (format) {
      case Format::q8:
        std::copy_n(codes, kPanel, planes[step]);
        break;
      case Format::q4:
      case Format::iq4:
      case Format::fp4:
        for (int c = 0; c < 16; ++c) planes[step / 2][step % 2 * 16 + c] = codes[c] | codes[c + 16] << 4;
        break;
      case Format::q5:
        for (int c = 0; c < kPanel; ++c) {
          planes[step / 2][c] |= (codes[c] & 0x0F0F0F0Fu) << step % 2 * 4;
          planes[4][c] |= (codes[c] >> 4 & 0x01010101u) << step;
        }
        break;
      case Format::q6:
        for (int c = 0; c < kPanel && step % 4 < 3; ++c) {
          planes[step - step / 4][c] = codes[c] | (steps[step | 3][c] >> step % 4 * 2 & 0x03030303u) << 6;
        }
        break;
      case Format::q2:
        for (int c = 0; c < kPanel; ++c) planes[step / 4][c] |= codes[c] << step % 4 * 2;
        break;
      case Format::q3:
        for (int c = 0; c < kPanel && step < 6; ++c) planes[step / 2][c] |= codes[c] << step % 2 * 3;
        for (int c = 0; c < kPanel && step >= 6; ++c) {
          planes[step % 2][c] |= (codes[c] & 0x03030303u) << 6;
          planes[2][c] |= (codes[c] & 0x04040404u) << (step - 2);
        }
        break;
      case Format::bf16:  // holds no codes
        return;
    }
  }
  std::memcpy(to, planes, value_bytes(format));
}

}  // namespace

bool Matrix::pack_quantized(int first_row, const QuantizedRows& source) {
  require(traits(layout_.format).integer, "the format holds no codes");
  require(source.rows > 0 && source.codes.size() % source.rows == 0, "the codes are not whole rows");
  require_rows(first_row, source.rows);
  const size_t row_bytes = source.codes.size() / source.rows, span_bytes = layout_.scaling_bytes() / kPanel;
  const size_t spans = ceil_div(groups(), layout_.span), scaling_bytes = spans * span_bytes;
  const int bits = traits(layout_.format).bits;
  require_fields(source.fields, packed_columns(), bits, row_bytes);
  if (const auto& scaling = source.inline_scaling) {
    require_fields({{16, scaling->halves}}, spans * layout_.halves(), 16, row_bytes);
    require_fields(scaling->fields, ceil_div(groups() * 4 * layout_.words(), layout_.span), 8, row_bytes);
  }
  require(source.scaling.size() == (source.inline_scaling ? 0 : source.rows * scaling_bytes),
          "the scaling does not fit the layout");

  const std::lock_guard lock(runtime_->busy);
  const size_t panel_words = (ceil_div<size_t>(row_bytes, 4) + 1) * kPanel;
  std::vector<uint32_t> scratch(runtime_->pool.threads() * panel_words);
  std::atomic<bool> sound = true;
  runtime_->pool.run(ceil_div(source.rows, kPanel), [&](int index, int thread) {
    const int rows = std::min(kPanel, source.rows - index * kPanel);
    uint8_t* panel = data_.get() + (first_row / kPanel + index) * panel_bytes_;
    uint32_t* words = scratch.data() + thread * panel_words;
    if (rows < kPanel) std::fill_n(words, panel_words, 0);
    const uint8_t* codes = source.codes.data() + index * kPanel * row_bytes;
    transpose<uint32_t>(codes, row_bytes, rows, row_bytes / 4, words);
    for (int c = 0; c < rows && row_bytes % 4; ++c) {
      std::memcpy(words + row_bytes / 4 * kPanel + c, codes + c * row_bytes + row_bytes / 4 * 4,
                  row_bytes % 4);
    }

    for (int group = 0; group < groups(); ++group) {
      uint8_t* to = panel + layout_.values_at(group);
      uint32_t steps[kSteps][kPanel];
      for (int step = 0; step < kSteps; ++step) {
        read_four(source.fields, source.shift, bits, words, group * kGroup + step * kStep, steps[step]);
        std::fill(steps[step] + rows, steps[step] + kPanel, 0);  // padding: fp4 has no scale of 0 to hide it
      }
      store_codes(steps, layout_.format, to);
      to += value_bytes(layout_.format);
      if (group % layout_.span != 0) continue;
      const size_t span = group / layout_.span, half_bytes = layout_.halves() * sizeof(Half);
      if (source.inline_scaling) {
        read_scaling(*source.inline_scaling, layout_, words, span, to);
      } else {
        const uint8_t* from = &source.scaling[index * kPanel * scaling_bytes + span * span_bytes];
        transpose<Half>(from, scaling_bytes, rows, layout_.halves(), to);
        transpose<uint32_t>(from + half_bytes, scaling_bytes, rows, layout_.words(),
                            to + kPanel * half_bytes);
      }
      if (!is_sound(layout_, to)) sound = false;
    }
  });
  return sound;
}

}  // namespace longstride
