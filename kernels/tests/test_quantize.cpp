// Quantising activations, and the bounds that `Activations` promises.
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

std::vector<Activations> quantized(const Kernels& kernels, const std::vector<float>& x, Format format) {
  std::vector<Activations> groups(ceil_div<size_t>(x.size(), kGroup));
  kernels.quantize(x.data(), int(x.size()), format, groups.data(), 1);
  return groups;
}

bool same_group(const Activations& a, const Activations& b) { return std::memcmp(&a, &b, sizeof a) == 0; }

// The sums that must fit 16 bits, at their largest in one group.
struct Extremes {
  int value = 0;
  int pair = 0;
  int lane = 0;
};

Extremes extremes_of(const Activations& group) {
  Extremes most;
  int lanes[2][2] = {};
  for (int i = 0; i < kGroup; i += 2) {
    const int a = group.values[i], b = group.values[i + 1];
    most.value = std::max({most.value, std::abs(a), std::abs(b)});
    most.pair = std::max(most.pair, std::abs(a + b));
    most.lane = std::max(most.lane, lanes[i / 16][i / 2 % 2] += std::abs(a) + std::abs(b));
  }
  return most;
}

TEST_EACH_SET(activations_keep_their_bounds_and_waste_no_range) {
  std::vector<float> x = hard_activations();
  for (float value : Random(5).floats(2000 * kGroup)) x.push_back(value * value * value);
  const std::vector<Activations> groups = quantized(kernels, x, Format::q8);
  int largest_pair = 0, largest_lane = 0;
  for (size_t g = 0; g < groups.size(); ++g) {
    describe("group %zu", g);
    const Extremes most = extremes_of(groups[g]);
    CHECK(most.value <= 127 && most.pair <= 128 && most.lane <= 255);
    largest_pair = std::max(largest_pair, most.pair);
    largest_lane = std::max(largest_lane, most.lane);

    const double scale = groups[g].scale;
    const bool negligible = scale <= 0x1p-100;
    CHECK(negligible || most.value == 127 || most.pair >= 126 || most.lane >= 247);
    for (int i = 0; i < kGroup; ++i) {
      CHECK(within(negligible ? 0x1p-93 : 0.5001 * scale, groups[g].values[i] * scale, x[g * kGroup + i]));
    }
  }
  CHECK(largest_pair == 128 && largest_lane >= 254);
}

TEST_EACH_SET(activations_cancel_the_weights_offset) {
  for (Format format : {Format::q8, Format::q4}) {
    for (const Activations& group : quantized(kernels, hard_activations(), format)) {
      int lanes[2][2] = {}, all = 0;
      for (int i = 0; i < kGroup; ++i) {
        lanes[i / 16][i / 2 % 2] -= weight_offset(format) * group.values[i];
        all -= weight_offset(format) * group.values[i];
      }
      CHECK(group.start == all);
      for (int i = 0; i < 4; ++i) CHECK(group.lane_starts[i / 2][i % 2] == lanes[i / 2][i % 2]);
    }
  }
}

TEST_EACH_SET(activations_equal_the_portable_ones) {
  for (Format format : {Format::q8, Format::q4}) {
    const std::vector<float> x = hard_activations();
    const auto got = quantized(kernels, x, format), expected = quantized(portable(), x, format);
    CHECK(std::equal(got.begin(), got.end(), expected.begin(), same_group));
  }
}

TEST_EACH_SET(a_ragged_group_is_padded_with_zeros_and_strides_are_kept) {
  constexpr int kStride = 3;
  for (int n : {1, 2, 15, 31, 33, 63, 77}) {
    describe("n = %d", n);
    const std::vector<float> x = Random(n).floats(n);
    std::vector<float> padded = x;
    padded.resize(round_up(n, kGroup));
    const std::vector<Activations> expected = quantized(kernels, padded, Format::q8);
    std::vector<Activations> got(expected.size() * kStride);
    kernels.quantize(x.data(), n, Format::q8, got.data(), kStride);
    for (size_t i = 0; i < got.size(); ++i) {
      CHECK(same_group(got[i], i % kStride ? Activations{} : expected[i / kStride]));
    }
  }
}

TEST_EACH_SET(an_activation_that_is_not_finite_reaches_its_own_scale_only) {
  for (float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (int at = 0; at < kGroup; ++at) {
      describe("%g at %d", bad, at);
      std::vector<float> x = Random(at).floats(2 * kGroup);
      const Activations neighbour = quantized(kernels, x, Format::q8)[1];
      x[at] = bad;
      const std::vector<Activations> groups = quantized(kernels, x, Format::q8);
      CHECK(!std::isfinite(groups[0].scale) && same_group(groups[1], neighbour));
    }
  }
}

}  // namespace
}  // namespace longstride::testing
