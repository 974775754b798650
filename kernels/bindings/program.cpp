#include "bindings/common.h"
#include "runtime/exact_math.h"

namespace longstride {
namespace {

std::vector<KvShape> shapes_of(const std::vector<std::pair<int, int>>& layers) {
  std::vector<KvShape> shapes;
  for (auto [heads, head_size] : layers) shapes.push_back({heads, head_size});
  return shapes;
}

}  // namespace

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

}  // namespace longstride
