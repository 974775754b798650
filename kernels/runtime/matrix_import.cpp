// Moves a quantised checkpoint's bits into panels. Nothing is computed, so one version serves every
// processor.
#include <algorithm>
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

// Gives each channel a word of four codes. `words` is [word of a row][32 channels].
void read_step(const QuantizedRows& source, const uint32_t* words, int column, int columns, Format format,
               uint32_t* step) {
  std::fill_n(step, kPanel, 0);
  const uint32_t largest = 2 * weight_offset(format) - 1;
  for (int i = 0; i < std::min(kStep, columns - column); ++i) {
    uint32_t codes[kPanel];
    std::fill_n(codes, kPanel, uint32_t(source.shift));
    int below = 0;
    for (const BitField& field : source.fields) {
      const uint32_t position = field.positions[column + i], mask = (1u << field.bits) - 1;
      const uint32_t* word = words + size_t(position / 32) * kPanel;
      for (int c = 0; c < kPanel; ++c) codes[c] += (word[c] >> position % 32 & mask) << below;
      below += field.bits;
    }
    for (int c = 0; c < kPanel; ++c) step[c] |= (codes[c] & largest) << 8 * i;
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
      case Format::bf16:  // holds no codes
        return;
    }
  }
  std::memcpy(to, planes, value_bytes(format));
}

}  // namespace

void Matrix::pack_quantized(int first_row, const QuantizedRows& source) {
  require(traits(layout_.format).integer, "the format holds no codes");
  require(source.rows > 0 && source.codes.size() % source.rows == 0, "the codes are not whole rows");
  require_rows(first_row, source.rows);
  const size_t row_bytes = source.codes.size() / source.rows, span_bytes = layout_.scaling_bytes() / kPanel;
  const size_t scaling_bytes = ceil_div(groups(), layout_.span) * span_bytes;
  require(source.scaling.size() == source.rows * scaling_bytes, "the scaling does not fit the layout");
  int bits = 0;
  for (const BitField& field : source.fields) {
    require(field.bits > 0 && field.bits <= traits(layout_.format).bits - bits,
            "the codes do not fit the format");
    bits += field.bits;
    const auto inside = [&](int32_t at) {
      return at >= 0 && at % 32 + field.bits <= 32 && size_t(at) + field.bits <= 8 * row_bytes;
    };
    require(
        field.positions.size() == size_t(packed_columns()) && std::ranges::all_of(field.positions, inside),
        "a code lies outside its row, or across two words");
  }

  const std::lock_guard lock(runtime_->busy);
  const size_t panel_words = ceil_div<size_t>(row_bytes, 4) * kPanel;
  std::vector<uint32_t> scratch(runtime_->pool.threads() * panel_words);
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

    const uint8_t* scaling = source.scaling.data() + index * kPanel * scaling_bytes;
    for (int group = 0; group < groups(); ++group) {
      uint8_t* to = panel + layout_.values_at(group);
      uint32_t steps[kSteps][kPanel];
      for (int step = 0; step < kSteps; ++step) {
        read_step(source, words, group * kGroup + step * kStep, packed_columns(), layout_.format,
                  steps[step]);
      }
      store_codes(steps, layout_.format, to);
      to += value_bytes(layout_.format);
      if (group % layout_.span != 0) continue;
      const size_t half_bytes = layout_.halves() * sizeof(Half);
      transpose<Half>(scaling, scaling_bytes, rows, layout_.halves(), to);
      transpose<uint32_t>(scaling + half_bytes, scaling_bytes, rows, layout_.words(),
                          to + kPanel * half_bytes);
      scaling += span_bytes;
    }
  });
}

}  // namespace longstride
