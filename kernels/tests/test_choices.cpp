// The products that read only chosen weights: experts, and the output heads of drafters.
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

constexpr int kChoiceWidth = 40;

// One row's product, in whole panels. The tests of matrix products hold this to double precision.
std::vector<float> times(const Matrix& matrix, const float* x) {
  std::vector<float> prepared(matrix.prepared_bytes() / sizeof(float) + 1), out(matrix.panels() * kPanel);
  auto* block = reinterpret_cast<uint8_t*>(prepared.data());
  matrix.prepare(x, block, 0, 1);
  for (int panel = 0; panel < matrix.panels(); ++panel)
    matrix.multiply(panel, block, 1, &out[panel * kPanel], kPanel);
  return out;
}

bool among_best(std::span<const float> scores, int index, int chosen) {
  int better = 0;
  for (int other = 0; other < int(scores.size()); ++other) {
    better += scores[other] > scores[index] || (scores[other] == scores[index] && other < index);
  }
  return better < chosen;
}

struct Mixture : Workbench {
  static constexpr int kExperts = 5, kChosen = 3, kInner = 21, kUp = kPanel;

  // The experts' formats differ, as they may in an imported checkpoint.
  Mixture(const Kernels& kernels, int threads, bool narrowed = false)
      : Workbench(kernels, threads),
        x(buffer(kChoiceWidth, narrowed)),
        scores(buffer(kExperts, narrowed)),
        out(buffer(kChoiceWidth, narrowed)) {
    Random random(56);
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto gate_up =
          matrix(kFormats[expert % 3], kUp + kInner, random.floats((kUp + kInner) * kChoiceWidth, 0.4f));
      experts.push_back(
          {gate_up, matrix(kFormats[expert / 2], kChoiceWidth, random.floats(kChoiceWidth * kInner, 0.4f))});
    }
    program.mix_experts(x, scores, {kChosen, gains}, experts, Gate::gelu, out);
  }

  std::vector<float> run(std::span<const float> inputs, std::span<const float> all_scores) {
    const int rows = int(inputs.size()) / kChoiceWidth;
    write(x, inputs);
    write(scores, all_scores);
    CHECK(program.run({span_of(rows, rows, {}, rows)}));
    return read(out, rows);
  }

  void check_close(const float* input, std::span<const float> row_scores, const float* got) const {
    double sums[kChoiceWidth] = {}, total = 0;
    for (int expert = 0; expert < kExperts; ++expert) {
      if (!among_best(row_scores, expert, kChosen)) continue;
      std::vector<float> inner = times(*experts[expert].gate_up, input);
      portable().geglu(inner.data(), &inner[kUp], kInner, inner.data());
      const std::vector<float> result = times(*experts[expert].down, inner.data());
      const double weight = std::exp(double(row_scores[expert]));
      for (int i = 0; i < kChoiceWidth; ++i) sums[i] += weight * gains[expert] * result[i];
      total += weight;
    }
    for (int i = 0; i < kChoiceWidth; ++i) CHECK(within(2e-6, got[i], sums[i] / total));
  }

  const View x, scores, out;
  const std::vector<float> gains = {1, 0.5f, 1.5f, 0.75f, 2};
  std::vector<Expert> experts;
};

TEST_EACH_SET(a_row_mixes_its_best_experts_however_many_others_chose_them) {
  constexpr int kRows = kRowBlock + 13, kExperts = Mixture::kExperts;
  Random random(57);
  const std::vector<float> x = random.floats(kRows * kChoiceWidth);
  std::vector<float> scores = random.floats(kRows * kExperts, 2);
  for (int row = 0; row < kRows; ++row) scores[row * kExperts + 2] = 4;  // more than a block on one expert
  std::fill_n(&scores[kExperts], kExperts, 200.0f);                      // ties, too large for a plain exp
  scores[2 * kExperts] = -INFINITY;

  Mixture together(kernels, 3), alone(kernels, 1, true);
  const std::vector<float> got = together.run(x, scores);
  CHECK(alone.program.run({span_of(3, 3)}));  // no row is wanted
  for (int row = 0; row < kRows; ++row) {
    describe("row %d", row);
    const auto row_scores = rows_in(scores, kExperts, row);
    alone.check_close(&x[row * kChoiceWidth], row_scores, &got[row * kChoiceWidth]);
    CHECK(same_bits(alone.run(rows_in(x, kChoiceWidth, row), row_scores), rows_in(got, kChoiceWidth, row)));
  }
  check_hash(got, 0x6FBF4564AED2741Bu);
}

TEST_EACH_SET(a_score_that_is_not_a_number_spoils_its_own_row_only) {
  constexpr int kExperts = Mixture::kExperts;
  Random random(58);
  const std::vector<float> x = random.floats(4 * kChoiceWidth);
  std::vector<float> scores = random.floats(4 * kExperts);
  Mixture mixture(kernels, 2);
  const std::vector<float> expected = mixture.run(x, scores);
  scores[kExperts - 1] = NAN;
  std::fill_n(&scores[kExperts], kExperts, NAN);
  scores[2 * kExperts + 1] = INFINITY;
  const std::vector<float> got = mixture.run(x, scores);
  for (float value : rows_in(got, kChoiceWidth, 0, 3)) CHECK(std::isnan(value));
  CHECK(same_bits(rows_in(got, kChoiceWidth, 3), rows_in(expected, kChoiceWidth, 3)));
}

TEST(each_kind_of_routing_weighs_its_choice) {
  const auto check = [](const Routing& routing, int first, int second, double weight, double next) {
    const float scores[] = {0, std::log(3.0f), std::log(4.0f)};  // sigmoids of 1/2, 3/4 and 4/5
    int order[3], experts[2];
    float keys[3], weights[2];
    routing.route(scores, order, keys, experts, weights);
    CHECK(experts[0] == first && experts[1] == second);
    CHECK(within(1e-6, weights[0], weight) && within(1e-6, weights[1], next));
  };
  check({2, {1, 1, 2}}, 2, 1, 2 * 4.0 / 7, 3.0 / 7);
  check({2, {1, 1, 1}, false}, 2, 1, 4.0 / 8, 3.0 / 8);
  check({2, {1, 1, 1}, false, true}, 2, 1, 0.8, 0.75);
  check({2, {1, 1, 1}, true, true, {0.4f, 0, 0}}, 0, 2, 0.5 / 1.3, 0.8 / 1.3);
}

TEST_EACH_SET(an_expert_may_have_biases_and_its_up_projection_apart) {
  constexpr int kInner = 21;
  Workbench bench(kernels, 2);
  Random random(92);
  const auto matrix = [&](Format format, int rows, int columns) {
    return bench.matrix(format, rows, random.floats(rows * columns, 0.4f));
  };
  const Expert expert{matrix(Format::q4, kInner, kChoiceWidth), matrix(Format::q8, kChoiceWidth, kInner),
                      matrix(Format::q8, kInner, kChoiceWidth), random.floats(2 * kInner + kChoiceWidth)};
  const View x = bench.buffer(kChoiceWidth), out = bench.buffer(kChoiceWidth);
  bench.program.mix_experts(x, {x.buffer, 0, 1}, {1, {1}}, {expert}, Gate::clamped_silu, out);
  const std::vector<float> inputs = random.floats(3 * kChoiceWidth);
  bench.write(x, inputs);
  CHECK(bench.program.run({span_of(3, 3)}));
  const std::vector<float> got = bench.read(out, 3);
  const auto biased = [&](const Matrix& weights, const float* input, int first) {
    std::vector<float> sums = times(weights, input);
    sums.resize(weights.rows());
    for (int i = 0; i < weights.rows(); ++i) sums[i] += expert.bias[first + i];
    return sums;
  };
  for (int row = 0; row < 3; ++row) {
    const float* input = &inputs[row * kChoiceWidth];
    std::vector<float> inner = biased(*expert.gate_up, input, 0);
    portable().clamped_swiglu(inner.data(), biased(*expert.up, input, kInner).data(), kInner, inner.data());
    CHECK(same_bits(biased(*expert.down, inner.data(), 2 * kInner), rows_in(got, kChoiceWidth, row)));
  }
}

TEST_EACH_SET(a_shortlist_scores_the_common_panels_and_its_own_spans) {
  constexpr int kPanels = 6, kTokens = kPanels * kPanel, kRows = kRowBlock + 3;
  Random random(59);
  const std::vector<float> x = random.floats(kRows * kChoiceWidth),
                           weights = random.floats(kTokens * kChoiceWidth);
  for (Format format : kFormats) {
    Workbench bench(kernels, 3);
    const int common = format == Format::q4 ? 0 : 2;
    const View in = bench.buffer(kChoiceWidth, true), out = bench.buffer(kTokens, true);
    const auto head = bench.matrix(format, kTokens, weights);
    bench.program.shortlisted(in, head, common, out);
    bench.write(in, x);
    CHECK(bench.program.run({span_of(2, 2)}) && bench.program.run({span_of(2, 2, {}, 2)}));
    std::vector<Span> spans = {span_of(5, 5, {}, 2), span_of(1, 1), span_of(kRows - 2, 70, {}, kRows - 2)};
    spans[0].shortlist = {5, 3, 5, 1};
    spans[1].shortlist = {2};
    spans[2].shortlist = {4, 5};
    CHECK(bench.program.run(spans));
    for (int row = 0; row < kRows; ++row) {
      describe("%s, row %d", name_of(format), row);
      const std::vector<int32_t>& listed = spans[row < 2 ? 0 : 2].shortlist;
      std::vector<float> expected = times(*head, &x[row * kChoiceWidth]);
      for (int panel = common; panel < kPanels; ++panel) {
        if (!std::count(listed.begin(), listed.end(), panel))
          std::fill_n(&expected[panel * kPanel], kPanel, -INFINITY);
      }
      CHECK(same_bits(bench.read(out, 1, row), expected));
    }
  }
}

TEST_EACH_SET(a_clustered_head_scores_the_tokens_of_the_best_clusters) {
  constexpr int kClusters = 6, kChosen = 2, kRows = 5;
  Random random(60);
  for (auto [format, size] : {std::pair{Format::q8, 45}, {Format::q4, 32}, {Format::bf16, 7}}) {
    const int tokens = kClusters * size;
    const std::vector<float> x = random.floats(kRows * kChoiceWidth),
                             weights = random.floats(tokens * kChoiceWidth);
    std::vector<float> scores = random.floats(kRows * kClusters);
    std::fill_n(scores.begin(), kClusters, 1.0f);
    scores.back() = 9;
    const std::vector<int32_t> order = random.permutation(tokens);
    Workbench bench(kernels, 3);
    const View in = bench.buffer(kChoiceWidth), ranks = bench.buffer(kClusters), out = bench.buffer(tokens);
    const auto head = bench.matrix(format, tokens, weights);
    bench.program.clustered(in, ranks, kChosen, head, order, out);
    bench.write(in, x);
    bench.write(ranks, scores);
    CHECK(bench.program.run({span_of(kRows, kRows)}));
    for (int row = 0; row < kRows; ++row) {
      describe("%s, row %d", name_of(format), row);
      const std::vector<float> whole = times(*head, &x[row * kChoiceWidth]), got = bench.read(out, 1, row);
      for (int at = 0; at < tokens; ++at) {
        const bool scored = among_best(rows_in(scores, kClusters, row), at / size, kChosen);
        CHECK(same_bits(got[order[at]], scored ? whole[at] : -INFINITY));
      }
    }
  }
}

}  // namespace
}  // namespace longstride::testing
