// The convolution and the delta rule: their arithmetic, and states under trees, saves and kept paths.
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

TEST_EACH_SET(convolve_matches_double_precision) {
  Random random(50);
  for (int n : {1, 7, 16, 17, 100}) {
    for (int taps : {2, 3, 4, 8}) {
      describe("n = %d, %d taps", n, taps);
      const int stride = n + 3;
      const std::vector<float> x = random.floats(taps * n, 3), weights = random.floats(taps * stride - 3);
      const float* inputs[8];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = &x[tap * n];
      std::vector<float> got(n + 1, kUntouched), expected = got;
      const bool then_silu = taps != 3;
      kernels.convolve(inputs, weights.data(), stride, taps, then_silu, n, got.data());
      portable().convolve(inputs, weights.data(), stride, taps, then_silu, n, expected.data());
      CHECK(got[n] == kUntouched && same_bits(got, expected));
      for (int i = 0; i < n; ++i) {
        double sum = 0;
        for (int tap = 0; tap < taps; ++tap) sum += double(inputs[tap][i]) * weights[tap * stride + i];
        CHECK(within(5e-6, got[i], then_silu ? sum * logistic(sum) : sum));
      }
    }
  }
}

TEST_EACH_SET(delta_step_matches_double_precision) {
  constexpr float kDecay = 0.8f, kBeta = 0.6f;
  Random random(51);
  for (int size : {1, 5, 128}) {
    for (int columns : {1, 3, 4, 8, 15, 16, 17, 32}) {
      describe("keys of %d, %d columns", size, columns);
      const std::vector<float> from = random.floats(size * kPanel), key = random.floats(size, 0.2f),
                               query = random.floats(size, 0.2f), value = random.floats(columns);
      std::vector<float> to(from.size()), in_place = from, got(columns + 1, kUntouched), expected = got;
      kernels.delta_step(
          {from.data(), to.data(), key.data(), query.data(), size, value.data(), columns, kDecay, kBeta},
          got.data());
      portable().delta_step({in_place.data(), in_place.data(), key.data(), query.data(), size, value.data(),
                             columns, kDecay, kBeta},
                            expected.data());
      CHECK(got[columns] == kUntouched && same_bits(got, expected) && same_bits(to, in_place));
      for (int c = 0; c < columns; ++c) {
        double recalled = 0, answer = 0;
        for (int k = 0; k < size; ++k) recalled += double(kDecay) * from[k * kPanel + c] * key[k];
        for (int k = 0; k < size; ++k) {
          const double state = double(kDecay) * from[k * kPanel + c] + key[k] * (value[c] - recalled) * kBeta;
          CHECK(within(2e-6, to[k * kPanel + c], state));
          answer += state * query[k];
        }
        CHECK(within(5e-6, got[c], answer));
      }
    }
  }
}

// Both ops side by side. A row of input is the queries, keys, values, b and a, then enough columns more
// that the convolution, which reads them all, is split between threads.
struct Recurrent : Workbench {
  static constexpr int kKeyHeads = 2, kHeads = 4, kKeySize = 5, kValueSize = 35;
  static constexpr int kKeys = kKeyHeads * kKeySize, kValues = kHeads * kValueSize, kB = 2 * kKeys + kValues;
  static constexpr int kIn = 523, kOut = kValues + kIn;

  Recurrent(const Kernels& kernels, int threads, int taps = 4)
      : Workbench(kernels, threads),
        taps(taps),
        weights(Random(52).floats(taps * kIn)),
        in(buffer(kIn)),
        out(buffer(kOut)) {
    const auto part = [&](int start, int width) { return View{in.buffer, start, width}; };
    program.delta_rule(part(0, kKeys), part(kKeys, kKeys), part(2 * kKeys, kValues), part(kB, kHeads),
                       part(kB + kHeads, kHeads), log_rates, biases, kKeySize, {out.buffer, 0, kValues});
    program.convolve(in, weights, {out.buffer, kValues, kIn});
  }

  std::vector<float> run(std::span<const float> rows, const std::vector<Span>& spans) {
    write(in, rows);
    CHECK(program.run(spans));
    return read(out, int(rows.size()) / kIn);
  }

  // The outputs of the rows of `text` from `first` on, computed `each` at a time.
  std::vector<float> feed(const std::vector<float>& text, int first, int each, int state) {
    std::vector<float> values;
    for (int begin = first, length = int(text.size()) / kIn; begin < length; begin += each) {
      const int count = std::min(each, length - begin);
      Span span = span_of(count, begin + count);
      span.state = state;
      const std::vector<float> part = run(rows_in(text, kIn, begin, count), {span});
      values.insert(values.end(), part.begin(), part.end());
    }
    return values;
  }

  void check_close(const std::vector<float>& text, const std::vector<float>& outputs) const {
    std::vector<double> states(kValues * kKeySize);
    for (int row = 0; row < int(text.size()) / kIn; ++row) {
      const float *x = &text[row * kIn], *got = &outputs[row * kOut];
      for (int column = 0; column < kValues; ++column) {
        const int head = column / kValueSize;
        const float *query = x + head / (kHeads / kKeyHeads) * kKeySize, *key = query + kKeys;
        const double a = double(x[kB + kHeads + head]) + biases[head];
        const double decay = std::exp(-std::exp(double(log_rates[head])) * std::log1p(std::exp(a)));
        double *state = &states[column * kKeySize], change = x[2 * kKeys + column], answer = 0;
        for (int k = 0; k < kKeySize; ++k) change -= (state[k] *= decay) * key[k];
        for (int k = 0; k < kKeySize; ++k)
          answer += (state[k] += key[k] * change * logistic(x[kB + head])) * query[k];
        CHECK(within(1e-5, got[column], answer));
      }
      for (int column = 0; column < kIn; ++column) {
        double sum = 0;
        for (int back = 0; back < std::min(taps, row + 1); ++back) {
          sum += double(x[column - back * kIn]) * weights[(taps - 1 - back) * kIn + column];
        }
        CHECK(within(1e-5, got[kValues + column], sum * logistic(sum)));
      }
    }
  }

  const int taps;
  const std::vector<float> weights, log_rates = {-3, -1, 0.5f, -6}, biases = {0.3f, -30, -2, 30};
  const View in, out;
};

TEST_EACH_SET(recurrent_ops_match_double_precision_in_passes_of_any_size) {
  const std::vector<float> text = Random(53).floats(19 * Recurrent::kIn);
  std::vector<float> all;
  for (int taps : {2, 4, 8}) {
    describe("%d taps", taps);
    Recurrent alone(kernels, 1, taps), shared(kernels, 3, taps);
    const std::vector<float> expected = alone.feed(text, 0, 1, 0);
    alone.check_close(text, expected);
    shared.feed(std::vector<float>(text.size(), NAN), 0, 19, 1);  // a sequence's start clears its state
    for (int each : {2, 5, 19}) CHECK(same_bits(shared.feed(text, 0, each, 1), expected));
    all.insert(all.end(), expected.begin(), expected.end());
  }
  check_hash(all, 0x14ED8E1082B834F2u);
}

TEST_EACH_SET(saved_and_copied_states_continue_a_prefix) {
  constexpr int kIn = Recurrent::kIn, kOut = Recurrent::kOut, kLength = 12;
  const std::vector<float> text = Random(54).floats(kLength * kIn);
  Recurrent model(kernels, 2);
  const std::vector<float> expected = model.feed(text, 0, kLength, 0);
  for (int cached : {0, 1, 5}) {
    describe("%d cached", cached);
    if (cached) model.run(rows_in(text, kIn, 0, cached), {span_of(cached, cached)});
    Span span = span_of(4 + 2, cached + 4, {-1, 0});
    span.saves = {{cached + 4, 2}, {cached + 1, 1}};
    model.run(rows_in(text, kIn, cached, 4 + 2), {span});
    model.program.copy_state(0, 3);
    model.program.copy_state(0, 0);
    for (int state = 0; state < Workbench::kStates; ++state) {
      const int length = cached + (state == 1 ? 1 : 4);
      CHECK(same_bits(model.feed(text, length, 3, state), rows_in(expected, kOut, length, kLength - length)));
    }
  }
}

TEST_EACH_SET(recurrent_trees_in_a_batch_equal_plain_decoding_and_so_does_what_follows_a_kept_path) {
  constexpr int kIn = Recurrent::kIn, kOut = Recurrent::kOut;
  Random random(55);
  Recurrent model(kernels, 3), plain(kernels, 1);
  std::vector<float> texts[2];
  size_t longest = 0;
  for (int step = 0; step < 6; ++step) {
    std::vector<Span> spans;
    std::vector<float> rows;
    for (int sequence = 0; sequence < 2; ++sequence) {
      const int certain = 1 + random.below(2), nodes = (step + sequence) % 3 * 6;
      const std::vector<float> fresh = random.floats((certain + nodes) * kIn);
      spans.push_back(
          span_of(certain + nodes, int(texts[sequence].size()) / kIn + certain, random.tree(nodes)));
      spans.back().state = 3 - 2 * sequence;
      rows.insert(rows.end(), fresh.begin(), fresh.end());
    }
    const std::vector<float> got = model.run(rows, spans);

    for (int sequence = 0, row = 0; sequence < 2; ++sequence) {
      describe("step %d, sequence %d", step, sequence);
      const Span& span = spans[sequence];
      std::vector<float>& text = texts[sequence];
      const auto follow = [&](int from) {
        const auto values = rows_in(rows, kIn, from);
        text.insert(text.end(), values.begin(), values.end());
        CHECK(same_bits(plain.feed(text, int(text.size()) / kIn - 1, 1, 2), rows_in(got, kOut, from)));
      };
      plain.program.copy_state(sequence, 2);
      for (int slot = span.first_slot(); slot < span.chain; ++slot) follow(row++);
      plain.program.copy_state(2, sequence);
      const int nodes = int(span.parents.size()),
                kept = step % 2 ? nodes - 1 : random.below(nodes / 2 + 1) - 1;
      for (int turn = 0; turn <= nodes; ++turn) {  // every node, and last the one that is kept
        text.resize(span.chain * kIn);
        plain.program.copy_state(sequence, 2);
        for (int32_t node : path_to(span.parents, turn < nodes ? turn : kept)) follow(row + node);
      }
      plain.program.copy_state(2, sequence);
      model.program.keep_path(span.state, path_to(span.parents, kept));
      longest = std::max(longest, path_to(span.parents, kept).size());
      row += nodes;
    }
  }
  CHECK(longest > 3);  // than the convolution remembers
}

}  // namespace
}  // namespace longstride::testing
