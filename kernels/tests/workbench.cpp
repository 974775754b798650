#include "tests/workbench.h"

namespace longstride::testing {

void check_hash(std::span<const float> values, uint64_t golden) {
  Hash hash;
  for (float value : values) hash.add(value);
  describe("hash %#018llx", 0ull + hash.value);
  CHECK(hash.value == golden);
}

Workbench::Workbench(const Kernels& kernels, int threads, std::vector<KvShape> layers)
    : runtime(std::make_shared<Runtime>(kernels, threads)),
      store(std::make_shared<KvStore>(std::move(layers), 8)),
      program(runtime, store, kMaxRows, kMaxRows, kStates) {}

View Workbench::buffer(int width, bool narrowed) { return {program.add_buffer(width, narrowed), 0, width}; }

std::shared_ptr<Matrix> Workbench::matrix(Format format, int rows, std::span<const float> weights) {
  const auto packed = std::make_shared<Matrix>(runtime, format, rows, int(weights.size()) / rows);
  CHECK(packed->pack(0, reinterpret_cast<const uint8_t*>(weights.data()), weights.size_bytes(), Dtype::f32));
  return packed;
}

void Workbench::write(View view, std::span<const float> values, int first_row) {
  const Program::Rows rows = program.rows_of(view);
  for (int row = 0; row < int(values.size()) / view.width; ++row) {
    std::copy_n(&values[row * view.width], view.width, rows[first_row + row]);
  }
}

std::vector<float> Workbench::read(View view, int count, int first_row) const {
  const Program::Rows rows = program.rows_of(view);
  std::vector<float> values(count * view.width);
  for (int row = 0; row < count; ++row)
    std::copy_n(rows[first_row + row], view.width, &values[row * view.width]);
  return values;
}

Span span_of(int rows, int chain, std::vector<int32_t> parents, int wanted, int first_page) {
  return {std::vector<int32_t>(rows),
          chain,
          std::move(parents),
          {first_page + 2, first_page, first_page + 1},
          wanted};
}

}  // namespace longstride::testing
