#include "bindings/common.h"
#include "runtime/sampler.h"

namespace longstride {

void bind_sampling(nb::module_& m) {
  m.attr("NOT_FINITE") = Sampler::kNotFinite;
  m.attr("NOTHING_ALLOWED") = Sampler::kNothingAllowed;

  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, const Runtime& runtime, int vocabulary, const Tokens& prompt, uint64_t seed,
             uint32_t sample, std::vector<std::pair<int32_t, float>> bias, float repetition_penalty,
             float frequency_penalty, float presence_penalty, Tokens stop_tokens, int first_stop_position,
             float temperature, int top_k, float top_p, float min_p) {
            new (self) Sampler(
                runtime.kernels, vocabulary,
                {seed, sample, std::move(bias), repetition_penalty, frequency_penalty, presence_penalty,
                 std::move(stop_tokens), first_stop_position, temperature, top_k, top_p, min_p},
                prompt);
          },
          "runtime"_a, "vocabulary"_a, "prompt"_a, nb::kw_only(), "seed"_a, "sample"_a, "bias"_a,
          "repetition_penalty"_a, "frequency_penalty"_a, "presence_penalty"_a, "stop_tokens"_a,
          "first_stop_position"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a)
      .def(
          "pick",
          [](const Sampler& self, const Output& logits, int row, int position,
             std::optional<Array<int32_t>> mask) {
            return self.pick(logits[row], position, mask ? span_of(*mask) : std::span<const int32_t>{});
          },
          "logits"_a, "row"_a, "position"_a, "mask"_a.noconvert() = nb::none())
      .def("contenders", [](const Sampler& self, const Output& logits, int row, int position,
                            int count) { return self.contenders(logits[row], position, count); })
      .def("accept", &Sampler::accept);

  m.def("logprobs", [](const Runtime& runtime, const Output& logits, int row, int32_t token, int top) {
    Logprobs result = logprobs(runtime.kernels, logits[row], token, top);
    return std::pair(result.chosen, std::move(result.top));
  });
}

}  // namespace longstride
