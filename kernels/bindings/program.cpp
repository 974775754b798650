#include "bindings/common.h"
#include "runtime/exact_math.h"

namespace longstride {
namespace {

using SpanTuple = std::tuple<Tokens, int, Tokens, Tokens, int, int, std::vector<std::pair<int, int>>, Tokens,
                             Tokens, int, std::vector<Grid>>;

using Sizes = std::vector<std::pair<int, int>>;
using Formats = std::vector<KvFormat>;

// `formats` has one for each layer, or none to leave them all q8.
std::vector<KvShape> shapes_of(const Sizes& layers, const Formats& formats) {
  std::vector<KvShape> shapes;
  for (auto [heads, head_size] : layers) {
    shapes.push_back({heads, head_size, formats.empty() ? KvFormat::q8 : formats.at(shapes.size())});
  }
  return shapes;
}

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Binds a method that copies a page or a state to or from an array, without the GIL.
template <class Owner, auto method>
void copy_block(Owner& self, int index, const Bytes& bytes) {
  const nb::gil_scoped_release released;
  (self.*method)(index, {bytes.data(), bytes.size()});
}

}  // namespace

void bind_program(nb::module_& m) {
  m.attr("PAGE_SLOTS") = kPageSlots;
  m.attr("CHUNK_SLOTS") = kChunkSlots;
  m.def("exp", &exact::exp);
  m.def("log", &exact::log);

  nb::enum_<KvFormat>(m, "KvFormat").value("q8", KvFormat::q8).value("f16", KvFormat::f16);
  nb::class_<KvStore>(m, "KvStore")
      .def(
          "__init__",
          [](KvStore* self, const Sizes& layers, int pages, const Formats& formats) {
            new (self) KvStore(shapes_of(layers, formats), pages);
          },
          "layers"_a, "pages"_a, "formats"_a = Formats{})
      .def_static(
          "page_bytes",
          [](const Sizes& layers, const Formats& formats) {
            return KvStore::page_bytes(shapes_of(layers, formats));
          },
          "layers"_a, "formats"_a = Formats{})
      .def_prop_ro("pages", &KvStore::pages)
      .def_prop_ro("bytes_per_page", &KvStore::bytes_per_page)
      .def("read_page", &copy_block<KvStore, &KvStore::read_page>)
      .def("write_page", &copy_block<KvStore, &KvStore::write_page>)
      .def("copy_page", &KvStore::copy_page)
      .def("keep_path", &KvStore::keep_path);

  nb::class_<View>(m, "View").def(nb::init<int, int, int>());

  nb::class_<Reach>(m, "Reach").def(nb::init<int, int, bool, bool>());
  nb::class_<Grid>(m, "Grid")
      .def(nb::init<int, int, int>())
      .def_ro("start", &Grid::start)
      .def_ro("rows", &Grid::rows)
      .def_ro("columns", &Grid::columns)
      .def_prop_ro("end", &Grid::end);
  nb::enum_<Gate>(m, "Gate")
      .value("silu", Gate::silu)
      .value("gelu", Gate::gelu)
      .value("sigmoid", Gate::sigmoid)
      .value("clamped_silu", Gate::clamped_silu)
      .value("identity", Gate::identity);
  nb::class_<Routing>(m, "Routing").def(nb::init<int, std::vector<float>, bool, bool, std::vector<float>>());

  nb::enum_<Activation>(m, "Activation")
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("tanh", Activation::tanh)
      .value("sigmoid", Activation::sigmoid);

  using SharedMatrix = std::shared_ptr<Matrix>;
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Runtime>, std::shared_ptr<KvStore>, int, int, int,
                    std::shared_ptr<KvStore>>(),
           "runtime"_a, "store"_a, "max_rows"_a, "max_wanted"_a, "states"_a,
           "window_store"_a.none() = nb::none())
      .def("add_buffer", &Program::add_buffer)
      .def("embed", &Program::embed)
      .def("rotations",
           [](Program& self, std::vector<float> frequencies, float magnitude, bool anchored,
              std::vector<int> axes, View out) {
             self.rotations(std::move(frequencies), magnitude, out, anchored, std::move(axes));
           })
      .def("rms_norm", [](Program& self, View x, const Array<float>& weight, float epsilon,
                          View out) { self.rms_norm(x, copy_of(weight), epsilon, out); })
      .def("rotate", &Program::rotate)
      .def("linear", [](Program& self, View x, SharedMatrix matrix, const Array<float>& bias,
                        View out) { self.linear(x, std::move(matrix), copy_of(bias), out); })
      .def("adapted_linear",
           [](Program& self, View x, SharedMatrix matrix, const Array<float>& bias, View out,
              const std::vector<std::tuple<int, int, std::shared_ptr<LowRank>>>& tuples) {
             std::vector<Update> updates;
             for (const auto& [adapter, panel, weights] : tuples)
               updates.push_back({adapter, panel, weights});
             self.linear(x, std::move(matrix), copy_of(bias), out, std::move(updates));
           })
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("scale_by_position", &Program::scale_by_position)
      .def("soft_cap", &Program::soft_cap)
      .def("gated", &Program::gated)
      .def("pick_columns", &Program::pick_columns)
      .def("narrow", &Program::narrow)
      .def("store_kv", &Program::store_kv)
      .def("attend",
           [](Program& self, View queries, int layer, Reach reach, float scale, std::vector<float> sinks,
              View out) { self.attend(queries, layer, reach, scale, out, std::move(sinks)); })
      .def("store_vector", &Program::store_vector)
      .def("previous_vector", &Program::previous_vector)
      .def("layer_norm",
           [](Program& self, View x, const Array<float>& weight, const Array<float>& bias, float epsilon,
              View out) { self.layer_norm(x, copy_of(weight), copy_of(bias), epsilon, out); })
      .def("activate", &Program::activate)
      .def("scale_columns", [](Program& self, View x, const Array<float>& factors,
                               View out) { self.scale_columns(x, copy_of(factors), out); })
      .def("add_table_rows", [](Program& self, View x, View indices, const Array<float>& table,
                                View out) { self.add_table_rows(x, indices, copy_of(table), out); })
      .def("attend_spans",
           [](Program& self, View queries, View keys, View values, int head_size, float scale, int before,
              int after, const Array<float>& bias, View out) {
             self.attend_spans(queries, keys, values, head_size, scale, before, after, copy_of(bias), out);
           })
      .def("pool", &Program::pool)
      .def("place_pictures", &Program::place_pictures)
      .def("merge_patches", &Program::merge_patches)
      .def("clamp", &Program::clamp)
      .def("shift_columns", [](Program& self, View x, const Array<float>& shifts,
                               View out) { self.shift_columns(x, copy_of(shifts), out); })
      .def("convolve", [](Program& self, View x, const Array<float>& weights, bool then_silu,
                          View out) { self.convolve(x, copy_of(weights), out, then_silu); })
      .def("delta_rule", &Program::delta_rule)
      .def("mix_experts",
           [](Program& self, View x, View scores, Routing routing,
              const std::vector<std::vector<SharedMatrix>>& matrices, const Array<float>& biases,
              Gate function, View out) {
             std::vector<Expert> experts;
             for (const auto& its : matrices) {  // in the order of their products
               const size_t each = biases.size() / matrices.size();
               const float* bias = biases.data() + experts.size() * each;
               experts.push_back(
                   {its.at(0), its.back(), its.size() > 2 ? its[1] : nullptr, {bias, bias + each}});
             }
             self.mix_experts(x, scores, std::move(routing), std::move(experts), function, out);
           })
      .def("shortlisted", &Program::shortlisted)
      .def("clustered", &Program::clustered)
      .def("output",
           [](std::shared_ptr<Program> self, View view) { return Output{self, self->rows_of(view)}; })
      .def(
          "run",
          [](Program& self, std::vector<SpanTuple> tuples) {
            std::vector<Span> spans;
            for (SpanTuple& fields : tuples) {
              spans.push_back(std::apply([](auto&... field) { return Span{std::move(field)...}; }, fields));
            }
            return self.run(std::move(spans));
          },
          WithoutGil())
      .def("keep_path", &Program::keep_path, WithoutGil())
      .def("copy_state", &Program::copy_state, WithoutGil())
      .def_prop_ro("state_bytes", &Program::state_bytes)
      .def("read_state", &copy_block<Program, &Program::read_state>)
      .def("write_state", &copy_block<Program, &Program::write_state>)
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
