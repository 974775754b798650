// Conversion to and from half precision, on every value.
#include "tests/harness.h"
#include "tests/panel.h"

namespace longstride::testing {
namespace {

TEST(the_reference_half_has_the_standards_values) {
  const std::pair<Half, float> known[] = {{0x0001, 0x1p-24f}, {0x03FF, 0x1.ff8p-15f}, {0x0400, 0x1p-14f},
                                          {0x3C00, 1},        {0xC000, -2},           {0x7BFF, 65504},
                                          {0x8000, -0.0f},    {0xFC00, -INFINITY}};
  for (auto [bits, value] : known) CHECK(same_bits(from_half(bits), value) && to_half(value) == bits);
}

// A level of 1 unpacks to its scale.
TEST_EACH_SET(every_half_loads_exactly) {
  Panel panel(Format::q8, 1);
  for (int channel = 0; channel < kPanel; ++channel) panel.set_level(channel, 0, 1);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    float loaded;
    panel.set_scale(bits % kPanel, 0, Half(bits));
    kernels.unpack_row(panel.bytes.data(), Format::q8, bits % kPanel, 1, nullptr, &loaded);
    CHECK(same_bits(loaded, from_half(Half(bits))));
  }
}

// What the cache holds after storing `values`, as a key and as a value.
std::vector<Half> cached(const Kernels& kernels, const std::vector<float>& values) {
  constexpr int kSize = 203, kSlot = 5;
  std::vector<Half> page(head_bytes(KvFormat::f16, kSize) / sizeof(Half)), halves;
  const int32_t table = 0;
  for (size_t at = 0; at < values.size(); at += kSize) {
    const int size = int(std::min<size_t>(kSize, values.size() - at));
    kernels.store_key_value({reinterpret_cast<uint8_t*>(page.data()), 0, &table, size, KvFormat::f16}, kSlot,
                            &values[at], &values[at], nullptr);
    for (int d = 0; d < size; ++d) {
      halves.push_back(page[d * kPageSlots + kSlot]);
      CHECK(page[key_halves(size) + (d / 32 * kPageSlots + kSlot) * 32 + d % 32] == halves.back());
    }
  }
  return halves;
}

TEST_EACH_SET(every_half_and_every_midpoint_stores_to_nearest_even) {
  for (int sign : {0, 0x8000}) {
    std::vector<float> values;
    std::vector<Half> expected;
    for (int bits = sign; bits < sign + 0x7BFF; ++bits) {
      const float low = from_half(Half(bits)), high = from_half(Half(bits + 1)), middle = (low + high) / 2;
      values.insert(values.end(), {low, std::nextafter(middle, low), middle, std::nextafter(middle, high)});
      expected.insert(expected.end(), {Half(bits), Half(bits), Half(bits + bits % 2), Half(bits + 1)});
    }
    CHECK(cached(kernels, values) == expected);
  }
}

TEST_EACH_SET(the_cache_saturates_and_holds_no_nan) {
  CHECK(cached(kernels, {65504, 65520, 1e30f, INFINITY}) == std::vector<Half>(4, 0x7BFF));
  CHECK(cached(kernels, {-65504, -65520, -1e30f, -INFINITY}) == std::vector<Half>(4, 0xFBFF));
  CHECK(cached(kernels, {0x1p-149f, -0x1p-149f}) == std::vector<Half>{0, 0x8000});
  const std::vector<Half> from_nan = cached(kernels, {NAN, -NAN});
  CHECK(std::isfinite(from_half(from_nan[0])) && std::isfinite(from_half(from_nan[1])));
  CHECK(from_nan == cached(portable(), {NAN, -NAN}));
}

}  // namespace
}  // namespace longstride::testing
