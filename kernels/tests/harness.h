// A test is a function that makes at least one CHECK. The first to fail ends that test.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace longstride::testing {

// All that this processor runs and, on x86, the AVX-512 and AVX-VNNI sources over emulated intrinsics.
const std::vector<const Kernels*>& instruction_sets();
const Kernels& portable();

bool add_test(const char* name, void (*body)());
bool add_test(const char* name, void (*body)(const Kernels&));

extern long checks_made;
[[noreturn]] void fail(const char* file, int line, const char* condition);

// Names the case in hand, for the report of a failure.
void describe(const char* format, ...) __attribute__((format(printf, 1, 2)));

#define TEST(name)                                    \
  void name();                                        \
  const bool name##_is_added = add_test(#name, name); \
  void name()

// Runs once for each instruction set, which the body knows as `kernels`.
#define TEST_EACH_SET(name)                           \
  void name(const Kernels&);                          \
  const bool name##_is_added = add_test(#name, name); \
  void name(const Kernels& kernels)

// Only on the test's own thread.
#define CHECK(...) (++checks_made, (__VA_ARGS__) ? void() : fail(__FILE__, __LINE__, #__VA_ARGS__))

// std::logic_error covers invalid_argument and out_of_range, but not a failed allocation.
#define CHECK_REFUSED(...)                                  \
  try {                                                     \
    ++checks_made;                                          \
    __VA_ARGS__;                                            \
    fail(__FILE__, __LINE__, #__VA_ARGS__ " should throw"); \
  } catch (const std::logic_error&) {                       \
  }

// Tells the zeros apart, but not one NaN from another: processors differ in the NaN that they make.
inline bool same_bits(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (a != a && b != b);
}
bool same_bits(std::span<const float> a, std::span<const float> b);

inline bool within(double tolerance, double got, double expected) {
  return std::abs(got - expected) <= tolerance;
}

constexpr double kRounding = 0x1p-24;  // the largest relative error of one float operation
constexpr float kUntouched = -12345;   // fills the outputs' surroundings

constexpr Format kFormats[] = {Format::q8, Format::q4, Format::bf16};
inline const char* name_of(Format format) { return traits(format).name; }
constexpr KvFormat kKvFormats[] = {KvFormat::q8, KvFormat::f16};
inline const char* name_of(KvFormat format) { return format == KvFormat::q8 ? "q8" : "f16"; }

}  // namespace longstride::testing
