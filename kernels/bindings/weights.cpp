#include "bindings/common.h"

namespace longstride {
namespace {

using Fields = std::vector<std::pair<int, Array<int32_t>>>;

std::vector<BitField> fields_of(const Fields& given) {
  std::vector<BitField> fields;
  for (const auto& [bits, positions] : given) fields.push_back({bits, span_of(positions)});
  return fields;
}

}  // namespace

void bind_weights(nb::module_& m) {
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  nb::enum_<Format> formats(m, "Format");
  for (size_t i = 0; i < std::size(kFormats); ++i) formats.value(kFormats[i].name, Format(i));
  formats.def_prop_ro("bits", [](Format self) { return traits(self).bits; })
      .def_prop_ro("integer", [](Format self) { return traits(self).integer; })
      .def_prop_ro("rounds", [](Format self) { return traits(self).rounds; });
  nb::enum_<Scaling> scalings(m, "Scaling");
  for (size_t i = 0; i < std::size(kScalings); ++i) scalings.value(kScalings[i].name, Scaling(i));
  scalings.def_prop_ro("halves", [](Scaling self) { return traits(self).halves; })
      .def_prop_ro("words", [](Scaling self) { return traits(self).words; })
      .def_prop_ro("span", [](Scaling self) { return traits(self).span; });
  nb::class_<Layout>(m, "Layout").def(nb::init<Format, Scaling, int>());
  nb::enum_<Dtype>(m, "Dtype").value("f32", Dtype::f32).value("f16", Dtype::f16).value("bf16", Dtype::bf16);

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("trim_heap", &trim_heap, WithoutGil());
  nb::class_<Runtime>(m, "Runtime")
      .def(nb::new_([](const std::string& isa, int threads) {
        return std::make_shared<Runtime>(kernels_named(isa), threads);
      }))
      .def_prop_ro("isa", [](const Runtime& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Runtime& self) { return self.pool.threads(); })
      .def("sibling", &Runtime::sibling)
      .def("clock", [](const Runtime& self) { return self.busy.clock(); })
      .def("time_reading", &time_reading, WithoutGil());

  m.attr("MAX_ADAPTERS") = kMaxAdapters;
  nb::class_<LowRank>(m, "LowRank")
      .def("__init__",
           [](LowRank* self, Runtime& runtime, int rank, const Array<float>& a, const Array<float>& b,
              double scale) {
             const nb::gil_scoped_release released;
             new (self) LowRank(runtime, rank, span_of(a), span_of(b), scale);
           })
      .def_static("packed_bytes", &LowRank::packed_bytes);

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Runtime>, Layout, int, int, std::vector<int32_t>>())
      .def_static("packed_bytes", &Matrix::packed_bytes)
      .def(
          "pack",
          [](Matrix& self, int first_row, const Array<uint8_t>& data, Dtype dtype) {
            return self.pack(first_row, data.data(), data.size(), dtype);
          },
          "first_row"_a, "data"_a.noconvert(), "dtype"_a, WithoutGil())
      .def(
          "pack_quantized",
          [](Matrix& self, int first_row, int rows, const Array<uint8_t>& codes, const Fields& fields,
             int shift, const Array<uint8_t>& scaling,
             const std::optional<std::tuple<Array<int32_t>, Fields, int>>& inline_scaling) {
            QuantizedRows source{rows, span_of(codes), fields_of(fields), shift, span_of(scaling)};
            if (inline_scaling) {
              const auto& [halves, byte_fields, byte_shift] = *inline_scaling;
              source.inline_scaling = InlineScaling{span_of(halves), fields_of(byte_fields), byte_shift};
            }
            const nb::gil_scoped_release released;
            return self.pack_quantized(first_row, source);
          },
          "first_row"_a, "rows"_a, "codes"_a.noconvert(), "fields"_a, "shift"_a, "scaling"_a.noconvert(),
          "inline_scaling"_a.none())
      .def("unpack_row", [](const Matrix& self, int row) {
        require(row >= 0 && row < self.rows(), "a row is outside the matrix");
        std::vector<float> weights(self.columns());
        self.unpack_row(row, weights.data());
        return weights;
      });
}

}  // namespace longstride
