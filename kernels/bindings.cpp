// longstride._native. Its types are declared in src/longstride/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/exact_math.h"
#include "runtime/program.h"
#include "runtime/require.h"
#include "runtime/sampler.h"
#include "runtime/suffix_index.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace longstride;

namespace {

template <class T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Tokens = std::vector<int32_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}
std::vector<float> copy_of(const Array<float>& array) { return {array.data(), array.data() + array.size()}; }

std::vector<KvShape> shapes_of(const std::vector<std::pair<int, int>>& layers) {
  std::vector<KvShape> shapes;
  for (auto [heads, head_size] : layers) shapes.push_back({heads, head_size});
  return shapes;
}

// The rows of a program's output. Python names a row by number, which is cheaper than slicing an array.
struct Output {
  std::shared_ptr<Program> program;
  Program::Rows rows;

  std::span<const float> operator[](int row) const {
    require(row >= 0 && row < rows.capacity, "a row is outside the output");
    return {rows[row], size_t(rows.width)};
  }
};

void bind_weights(nb::module_& m) {
  m.attr("PANEL") = kPanel;
  nb::enum_<Format>(m, "Format").value("q8", Format::q8).value("q4", Format::q4).value("bf16", Format::bf16);
  nb::enum_<Dtype>(m, "Dtype").value("f32", Dtype::f32).value("f16", Dtype::f16).value("bf16", Dtype::bf16);

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::class_<Runtime>(m, "Runtime")
      .def(nb::new_([](const std::string& isa, int threads) {
        return std::make_shared<Runtime>(kernels_named(isa), threads);
      }))
      .def_prop_ro("isa", [](const Runtime& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Runtime& self) { return self.pool.threads(); })
      .def("time_reading", &time_reading, WithoutGil());

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Runtime>, Format, int, int>())
      .def_static("packed_bytes", &Matrix::packed_bytes)
      .def(
          "pack",
          [](Matrix& self, int first_row, const Array<uint8_t>& data, Dtype dtype) {
            return self.pack(first_row, data.data(), data.size(), dtype);
          },
          "first_row"_a, "data"_a.noconvert(), "dtype"_a, WithoutGil());
}

void bind_program(nb::module_& m) {
  m.attr("PAGE_SLOTS") = kPageSlots;
  m.def("exp", &exact::exp);
  m.def("log", &exact::log);

  nb::class_<KvStore>(m, "KvStore")
      .def("__init__", [](KvStore* self, const std::vector<std::pair<int, int>>& layers,
                          int pages) { new (self) KvStore(shapes_of(layers), pages); })
      .def_static("page_bytes",
                  [](const std::vector<std::pair<int, int>>& layers) {
                    return KvStore::page_bytes(shapes_of(layers));
                  })
      .def_prop_ro("pages", &KvStore::pages)
      .def("copy_page", &KvStore::copy_page)
      .def("keep_path", &KvStore::keep_path);

  nb::class_<View>(m, "View").def(nb::init<int, int, int>());

  using SpanTuple = std::tuple<Tokens, int, Tokens, Tokens, int>;
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Runtime>, std::shared_ptr<KvStore>, int, int>())
      .def("add_buffer", &Program::add_buffer)
      .def("embed", &Program::embed)
      .def("rotations", &Program::rotations)
      .def("rms_norm", [](Program& self, View x, const Array<float>& weight, float epsilon,
                          View out) { self.rms_norm(x, copy_of(weight), epsilon, out); })
      .def("rotate", &Program::rotate)
      .def("linear", [](Program& self, View x, std::shared_ptr<Matrix> matrix, const Array<float>& bias,
                        View out) { self.linear(x, std::move(matrix), copy_of(bias), out); })
      .def("add", &Program::add)
      .def("swiglu", &Program::swiglu)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend)
      .def("narrow", &Program::narrow)
      .def("output",
           [](std::shared_ptr<Program> self, View view) { return Output{self, self->rows_of(view)}; })
      .def(
          "run",
          [](Program& self, std::vector<SpanTuple> tuples) {
            std::vector<Span> spans;
            for (auto& [tokens, chain, parents, pages, wanted] : tuples) {
              spans.push_back({std::move(tokens), chain, std::move(parents), std::move(pages), wanted});
            }
            return self.run(std::move(spans));
          },
          WithoutGil())
      .def("abandon", &Program::abandon)
      .def_prop_ro("seconds", &Program::seconds);

  nb::class_<Output>(m, "Output")
      .def(
          "array",
          [](const Output& self) {
            return nb::ndarray<nb::numpy, float>(self.rows.data,
                                                 {size_t(self.rows.capacity), size_t(self.rows.width)},
                                                 nb::handle(), {int64_t(self.rows.stride), 1});
          },
          nb::rv_policy::reference_internal);
}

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

void bind_lookup(nb::module_& m) {
  m.attr("LENGTH_STEPS") = nb::cast(kLengthSteps);
  m.attr("SHARE_STEPS") = nb::cast(kShareSteps);
  m.attr("COUNT_STEPS") = nb::cast(kCountSteps);
  m.attr("END_OF_TEXT") = SuffixIndex::kEndOfText;

  nb::class_<SuffixIndex>(m, "SuffixIndex")
      .def(nb::init<>())
      .def("__len__", [](const SuffixIndex& self) { return self.tokens().size(); })
      .def("extend", [](SuffixIndex& self, const Tokens& tokens) { self.extend(tokens); })
      .def("guess", [](const SuffixIndex& self, int prompt_length, const Array<float>& odds, int max_nodes,
                       int max_depth, float floor, const std::vector<const SuffixIndex*>& history) {
        std::vector<std::tuple<int32_t, int, int>> guesses;
        for (Guess guess :
             guess_continuations(self, prompt_length, span_of(odds), max_nodes, max_depth, floor, history)) {
          guesses.emplace_back(guess.token, guess.parent, guess.feature);
        }
        return guesses;
      });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine that is never closed lives until the process ends
  bind_weights(m);
  bind_program(m);
  bind_sampling(m);
  bind_lookup(m);
}
