// Which rows, columns and slots a program's ops read.
#include "tests/reference_half.h"
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

TEST_EACH_SET(a_partial_rotation_leaves_the_rest_of_each_head) {
  constexpr int kRows = 3, kHead = 22, kTurned = 6;
  Random random(61);
  const std::vector<float> x = random.floats(kRows * 2 * kHead), angles = random.floats(kRows * kTurned);
  Workbench bench(kernels, 1);
  const View in = bench.buffer(2 * kHead), rotations = bench.buffer(kTurned), out = bench.buffer(2 * kHead);
  bench.program.rotate(in, rotations, kHead, out);
  bench.write(in, x);
  bench.write(rotations, angles);
  CHECK(bench.program.run({span_of(kRows, kRows)}));
  std::vector<float> expected = x;
  for (int head = 0; head < 2 * kRows; ++head) {
    portable().rotate(&x[head * kHead], &angles[head / 2 * kTurned], kTurned, &expected[head * kHead]);
  }
  CHECK(same_bits(bench.read(out, kRows), expected));
}

TEST(picked_columns_land_in_their_view_alone) {
  Workbench bench(portable(), 1);
  const View in = bench.buffer(8), out = bench.buffer(6);
  bench.program.pick_columns({in.buffer, 1, 7}, 2, 5, {out.buffer, 1, 4});
  bench.write(in, std::vector<float>{0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17});
  bench.write(out, std::vector<float>(12, -1));
  CHECK(bench.program.run({span_of(2, 2)}));
  CHECK(same_bits(bench.read(out, 2), std::vector<float>{-1, 1, 2, 6, 7, -1, -1, 11, 12, 16, 17, -1}));
}

TEST_EACH_SET(a_long_row_is_capped_scaled_and_gated_by_one_column) {
  constexpr int kWidth = 8192 + 37;
  const std::vector<float> x = Random(62).floats(2 * kWidth, 20), gates = {-1.5f, 0.7f};
  Workbench bench(kernels, 3);
  const View in = bench.buffer(kWidth), gate = bench.buffer(1), out = bench.buffer(kWidth);
  bench.program.soft_cap(in, 30, in);
  bench.program.scale(in, 0.25f, in);
  bench.program.gated(gate, in, Gate::sigmoid, out);
  bench.write(in, x);
  bench.write(gate, gates);
  CHECK(bench.program.run({span_of(2, 2)}));
  const std::vector<float> got = bench.read(out, 2);
  for (int i = 0; i < 2 * kWidth; ++i) {
    CHECK(within(2e-6, got[i], 7.5 * std::tanh(x[i] / 30.0) / (1 + std::exp(-double(gates[i / kWidth])))));
  }
  check_hash(got, 0x0D3410D4EEF30830u);
}

// Two sequences, one with a tree. Each slot's key and value is the same row, and so is its query.
struct Attending : Workbench {
  static constexpr int kSize = 10, kWidth = 2 * kSize, kSecond = 40, kRows = kSecond + 38;

  Attending(const Kernels& kernels, Reach reach, bool narrowed, KvFormat format = KvFormat::f16)
      : Workbench(kernels, 3, {{0, 7}, {2, kSize, format}}),
        tolerance(format == KvFormat::q8 ? 0.03 : 1e-5),
        x(Random(63).floats(kRows * kWidth, 2)) {
    const View in = buffer(kWidth), queries = narrowed ? buffer(kWidth, true) : in,
               out = buffer(kWidth, narrowed);
    program.store_kv(in, in, 1);
    if (narrowed) program.narrow(in, queries);
    program.attend(queries, 1, reach, 0.1f, out);
    write(in, x);
    CHECK(program.run({span_of(kSecond, kSecond, {}, 3), span_of(38, 34, {-1, -1, 0, 2}, 6, 3)}));
    got = read(out, narrowed ? 9 : kRows);
  }

  // A row's output, if it saw the rows from `first` to `last`.
  void check_close(int row, int first, int last) const {
    describe("row %d", row);
    for (int head = 0; head < kWidth; head += kSize) {
      double sums[kSize] = {}, total = 0;
      for (int other = first; other <= last; ++other) {
        const auto cached = [&](int d) { return double(from_half(to_half(x[other * kWidth + head + d]))); };
        double score = 0;
        for (int d = 0; d < kSize; ++d) score += x[row * kWidth + head + d] * cached(d);
        for (int d = 0; d < kSize; ++d) sums[d] += std::exp(0.1 * score) * cached(d);
        total += std::exp(0.1 * score);
      }
      for (int d = 0; d < kSize; ++d) CHECK(within(tolerance, got[row * kWidth + head + d], sums[d] / total));
    }
  }

  const double tolerance;
  const std::vector<float> x;
  std::vector<float> got;
};

TEST_EACH_SET(wanted_rows_attend_as_they_do_among_all_rows) {
  constexpr int kWidth = Attending::kWidth;
  for (Reach reach : {Reach{100}, {5}, {100, 1}, {5, 0, true}}) {
    describe("window %d, first %d, anchored %d", reach.window, reach.first, reach.anchored);
    const Attending all(kernels, reach, false, KvFormat::q8), wanted(kernels, reach, true, KvFormat::q8);
    CHECK(same_bits(rows_in(wanted.got, kWidth, 0, 3), rows_in(all.got, kWidth, Attending::kSecond - 3, 3)));
    CHECK(same_bits(rows_in(wanted.got, kWidth, 3, 6), rows_in(all.got, kWidth, Attending::kRows - 6, 6)));
  }
}

TEST_EACH_SET(attention_skips_the_positions_before_the_first) {
  for (auto [first, format] :
       {std::pair{1, KvFormat::f16}, {33, KvFormat::f16}, {1, KvFormat::q8}, {33, KvFormat::q8}}) {
    const Attending attending(kernels, {36, first}, false, format);
    for (int row = 0; row < Attending::kSecond; ++row) {  // an earlier query sees only itself
      attending.check_close(row, std::max(std::min(first, row), row - 35), row);
    }
  }
}

TEST_EACH_SET(anchored_queries_all_stand_before_the_chains_last_token) {
  std::vector<float> all;
  for (int window : {4, 100}) {
    const Attending attending(kernels, {window, 0, true}, false),
        bytes(kernels, {window, 0, true}, false, KvFormat::q8);
    for (int row = 0; row < Attending::kRows; ++row) {
      const int start = row < Attending::kSecond ? 0 : Attending::kSecond, anchor = start + (start ? 32 : 38);
      attending.check_close(row, std::max(start, anchor - window + 1), anchor);
      bytes.check_close(row, std::max(start, anchor - window + 1), anchor);
    }
    all.insert(all.end(), attending.got.begin(), attending.got.end());
  }
  check_hash(all, 0x1943EC001170DD0Bu);
}

TEST(anchored_rotations_hold_the_position_before_the_chains_last_token) {
  Workbench bench(portable(), 1);
  const View table = bench.buffer(2);
  bench.program.rotations({0.01f}, 1, table, true);
  CHECK(bench.program.run({span_of(1, 1), span_of(3, 9, {-1, 0})}));
  for (int row = 0; row < 4; ++row)
    CHECK(within(1e-7, bench.read(table, 1, row)[1], std::sin(row ? 0.07 : 0)));
}

TEST_EACH_SET(each_row_fetches_the_vector_of_the_slot_that_it_follows) {
  constexpr int kWidth = 37, kChain = 30, kRows = kChain + 5;
  const std::vector<int32_t> parents = {-1, -1, 1, 0, 2};
  std::vector<float> x = Random(64).floats(kRows * kWidth), cached(kWidth);  // zeros, then each slot's
  for (float value : x) cached.push_back(from_half(to_half(value)));
  for (bool narrowed : {false, true}) {
    Workbench bench(kernels, 2, {{1, 6}, {0, kWidth}, {0, 3}});
    const View in = bench.buffer(kWidth, narrowed), out = bench.buffer(kWidth, narrowed),
               other = bench.buffer(6);
    bench.program.store_vector(in, 1);
    bench.program.store_kv(other, other, 0);  // its neighbours in the page
    bench.program.store_vector({other.buffer, 0, 3}, 2);
    bench.program.previous_vector(1, out);
    bench.write(in, x);
    const Span span = span_of(kRows, kChain, parents, kRows);
    CHECK(bench.program.run(narrowed ? std::vector{span_of(2, 2, {}, 0, 3), span} : std::vector{span}));
    for (int row = 0; row < kRows; ++row) {
      describe("row %d", row);
      const int before = row < kChain ? row - 1 : kChain + parents[row - kChain];
      CHECK(same_bits(bench.read(out, 1, row), rows_in(cached, kWidth, before + 1)));
    }
    const std::vector<int32_t> path = {1, 2, 4};
    bench.store->keep_path(span.pages, kChain, path);
    for (int depth = 2; depth >= 0; --depth) {  // each pass writes over the slot after the one that it reads
      CHECK(bench.program.run({span_of(1, kChain + depth + 2, {}, 1)}));
      CHECK(same_bits(bench.read(out, 1), rows_in(cached, kWidth, kChain + path[depth] + 1)));
    }
  }
}

}  // namespace
}  // namespace longstride::testing
