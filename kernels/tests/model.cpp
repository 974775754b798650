#include "tests/model.h"

#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

constexpr int kHidden = 72, kInner = 52, kHeadSize = 20;
constexpr int kQueryWidth = 4 * kHeadSize, kKeyWidth = 2 * kHeadSize;
constexpr int kLayerWindows[] = {1 << 30, 24};

View columns_of(View view, int start, int width) { return {view.buffer, view.start + start, width}; }

}  // namespace

Model::Model(const Kernels& kernels, Format format, int threads, KvFormat kv)
    : runtime(std::make_shared<Runtime>(kernels, threads)),
      store(std::make_shared<KvStore>(std::vector<KvShape>(2, {2, kHeadSize, kv}), kPages)),
      program(runtime, store, kMaxRows, kMaxRows) {
  Random random(2024);
  const auto matrix = [&](int rows, int columns) {
    std::vector<float> weights = random.floats(rows * columns, 0.25f);
    for (int i = 0; i < columns; ++i) weights[columns + i] *= 0x1p-12f;  // its scales are subnormal halves
    const auto packed = std::make_shared<Matrix>(runtime, format, rows, columns);
    CHECK(packed->pack(0, reinterpret_cast<const uint8_t*>(weights.data()), weights.size() * 4, Dtype::f32));
    return packed;
  };
  const auto buffer = [&](int width, bool narrowed = false) {
    return View{program.add_buffer(width, narrowed), 0, width};
  };
  const auto linear = [&](View x, int rows, bool biased = false) {
    const View out = buffer(round_up(rows, kPanel), program.rows_of(x).narrowed);
    const std::vector<float> bias = random.floats(biased ? out.width : 0, 0.25f);
    program.linear(x, matrix(rows, x.width), bias, out);
    return columns_of(out, 0, rows);
  };
  const auto normed = [&](View x, int size) {
    const View out = buffer(x.width, program.rows_of(x).narrowed);
    program.rms_norm(x, random.floats(size, 2), 1e-5f, out);
    return out;
  };

  const View hidden = buffer(kHidden), rotations = buffer(kHeadSize), mixed = buffer(kQueryWidth);
  program.embed(matrix(kVocabulary, kHidden), hidden);
  program.rotations({1, 0.4f, 0.16f, 0.063f, 0.025f, 0.01f, 4e-3f, 1.6e-3f, 6.3e-4f, 2.5e-4f}, 1.1f,
                    rotations);
  for (int layer = 0; layer < 2; ++layer) {
    const View projected = linear(normed(hidden, kHidden), kQueryWidth + 2 * kKeyWidth, true);
    const View rotated = normed(columns_of(projected, 0, kQueryWidth + kKeyWidth), kHeadSize);
    program.rotate(rotated, rotations, rotations.width, rotated);
    program.store_kv(columns_of(rotated, kQueryWidth, kKeyWidth),
                     columns_of(projected, rotated.width, kKeyWidth), layer);
    program.attend(columns_of(rotated, 0, kQueryWidth), layer, {kLayerWindows[layer]}, 0.22f, mixed);
    program.add(hidden, linear(mixed, kHidden), hidden);

    const View inner = linear(normed(hidden, kHidden), 2 * kInner), gate = columns_of(inner, 0, kInner);
    program.gated(gate, columns_of(inner, kInner, kInner), Gate::silu, gate);
    program.add(hidden, linear(gate, kHidden), hidden);
  }
  const View wanted = buffer(kHidden, true);
  program.narrow(hidden, wanted);
  logits = linear(normed(wanted, kHidden), kVocabulary);
}

std::vector<float> Model::run(const std::vector<Span>& spans) {
  CHECK(program.run(spans));
  const Program::Rows rows = program.rows_of(logits);
  std::vector<float> values;
  int row = 0;
  for (const Span& span : spans) {
    for (int i = 0; i < span.wanted; ++i, ++row)
      values.insert(values.end(), rows[row], rows[row] + kVocabulary);
  }
  // Or a comparison could pass on NaN alone.
  CHECK(std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); }));
  return values;
}

std::vector<float> Model::feed(const std::vector<int32_t>& tokens, int first, int each,
                               const std::vector<int32_t>& pages) {
  std::vector<float> values;
  for (int begin = first; begin < int(tokens.size()); begin += each) {
    const int end = std::min(int(tokens.size()), begin + each);
    const std::vector<float> part =
        run({{{tokens.begin() + begin, tokens.begin() + end}, end, {}, pages, end - begin}});
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

}  // namespace longstride::testing
