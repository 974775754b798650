// A program of a few ops, whose inputs a test writes by hand.
#pragma once

#include "runtime/program.h"
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {

// FNV-1a.
struct Hash {
  void add(int32_t word) {
    for (int shift = 0; shift < 32; shift += 8) value = (value ^ uint8_t(word >> shift)) * 0x100000001B3u;
  }
  void add(float x) { add(std::bit_cast<int32_t>(x)); }

  uint64_t value = 0xCBF29CE484222325u;
};

// A new hash means that users' seeded outputs have changed.
void check_hash(std::span<const float> values, uint64_t golden);

struct Workbench {
  static constexpr int kMaxRows = 96, kStates = 4;

  Workbench(const Kernels& kernels, int threads, std::vector<KvShape> layers = {{1, 2}});

  View buffer(int width, bool narrowed = false);
  std::shared_ptr<Matrix> matrix(Format format, int rows, std::span<const float> weights);
  // Rows lie one after another in `values`, and in the result.
  void write(View view, std::span<const float> values, int first_row = 0);
  std::vector<float> read(View view, int rows, int first_row = 0) const;

  const std::shared_ptr<Runtime> runtime;
  const std::shared_ptr<KvStore> store;
  Program program;
};

// The last `rows` slots of a chain and its tree, on pages from `first_page` on.
Span span_of(int rows, int chain, std::vector<int32_t> parents = {}, int wanted = 0, int first_page = 0);

inline std::span<const float> rows_in(const std::vector<float>& values, int width, int first, int count = 1) {
  return std::span(values).subspan(size_t(first) * width, size_t(count) * width);
}

}  // namespace longstride::testing
