// A small decoder with seeded weights that uses every op, on sizes that fill no vector, group or panel.
// The golden hashes depend on all of it.
#pragma once

#include "runtime/program.h"

namespace longstride::testing {

class Model {
 public:
  static constexpr int kVocabulary = 203;
  static constexpr int kMaxRows = 128;
  static constexpr int kPages = 12;

  Model(const Kernels& kernels, Format format, int threads, KvFormat kv = KvFormat::q8);

  // The logits of the wanted rows, one after another.
  std::vector<float> run(const std::vector<Span>& spans);
  // The logits of each of `tokens` from `first` on, computed `each` at a time.
  std::vector<float> feed(const std::vector<int32_t>& tokens, int first, int each,
                          const std::vector<int32_t>& pages);

  const std::shared_ptr<Runtime> runtime;
  const std::shared_ptr<KvStore> store;
  Program program;
  View logits;
};

}  // namespace longstride::testing
