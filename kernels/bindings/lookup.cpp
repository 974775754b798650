#include "bindings/common.h"
#include "runtime/suffix_index.h"

namespace longstride {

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

}  // namespace longstride
