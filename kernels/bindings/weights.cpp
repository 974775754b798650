#include "bindings/common.h"

namespace longstride {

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

}  // namespace longstride
