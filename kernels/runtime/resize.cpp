#include "runtime/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "runtime/exact_math.h"
#include "runtime/require.h"

namespace longstride {
namespace {

constexpr int kChannels = 3;
constexpr int kFractionBits = 22;  // of a weight. An int32 then holds a byte's sum, with room for overshoot
constexpr int32_t kHalf = 1 << (kFractionBits - 1);
constexpr int kMaxSide = 1 << 16;

int radius_of(Filter filter) { return filter == Filter::bilinear ? 1 : filter == Filter::bicubic ? 2 : 3; }

double sinc(double x) {
  const double angle = x * std::numbers::pi;
  return x == 0 ? 1 : exact::rotation(angle).sine / angle;
}

double weight_at(Filter filter, double offset) {
  const double x = std::abs(offset);
  if (x >= radius_of(filter)) return 0;
  switch (filter) {
    case Filter::bilinear:
      return 1 - x;
    case Filter::bicubic:  // Keys' kernel, with a = -1/2
      return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
    case Filter::lanczos:
      return sinc(x) * sinc(x / 3);
  }
  return 0;
}

// The weights with which one output sums the inputs from `first` on.
struct Taps {
  int first;
  std::vector<int32_t> weights;
};

std::vector<Taps> taps_for(int inputs, int outputs, Filter filter) {
  const double step = double(inputs) / outputs, stretch = std::max(step, 1.0);
  const double reach = radius_of(filter) * stretch;
  std::vector<Taps> all(outputs);
  std::vector<double> weights;
  for (int output = 0; output < outputs; ++output) {
    const double centre = (output + 0.5) * step;
    Taps& taps = all[output];
    taps.first = std::max(int(centre - reach + 0.5), 0);
    double total = 0;
    weights.clear();
    for (int input = taps.first; input < std::min(int(centre + reach + 0.5), inputs); ++input) {
      total += weights.emplace_back(weight_at(filter, (input - centre + 0.5) * (1 / stretch)));
    }
    for (double weight : weights) {
      taps.weights.push_back(int32_t(weight / total * (1 << kFractionBits) + (weight < 0 ? -0.5 : 0.5)));
    }
  }
  return all;
}

uint8_t to_byte(int32_t sum) { return uint8_t(std::clamp(sum >> kFractionBits, 0, 255)); }

void resize_rows(Pixels<const uint8_t> from, Filter filter, int width, uint8_t* out) {
  const std::vector<Taps> all = taps_for(from.width, width, filter);
  for (int row = 0; row < from.height; ++row) {
    for (const Taps& taps : all) {
      const uint8_t* pixel = from.data + (size_t(row) * from.width + taps.first) * kChannels;
      int32_t sums[kChannels] = {kHalf, kHalf, kHalf};
      for (int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += *pixel++ * weight;
      }
      for (int32_t sum : sums) *out++ = to_byte(sum);
    }
  }
}

void resize_columns(Pixels<const uint8_t> from, Filter filter, int height, uint8_t* out) {
  const size_t bytes = size_t(from.width) * kChannels;
  std::vector<int32_t> sums;
  for (const Taps& taps : taps_for(from.height, height, filter)) {
    sums.assign(bytes, kHalf);
    const uint8_t* row = from.data + taps.first * bytes;
    for (int32_t weight : taps.weights) {
      for (size_t i = 0; i < bytes; ++i) sums[i] += row[i] * weight;
      row += bytes;
    }
    out = std::transform(sums.begin(), sums.end(), out, to_byte);
  }
}

}  // namespace

void resize(Pixels<const uint8_t> from, Filter filter, Pixels<uint8_t> to) {
  for (int side : {from.height, from.width, to.height, to.width})
    require(side >= 1 && side <= kMaxSide, "resize: a side is out of range");
  std::vector<uint8_t> between;
  if (from.width != to.width) {
    between.resize(size_t(from.height) * to.width * kChannels);
    resize_rows(from, filter, to.width, between.data());
    from = {between.data(), from.height, to.width};
  }
  if (from.height != to.height) return resize_columns(from, filter, to.height, to.data);
  std::memcpy(to.data, from.data, size_t(to.height) * to.width * kChannels);
}

}  // namespace longstride
