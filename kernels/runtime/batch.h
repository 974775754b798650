// The input of one pass: several sequences' tokens as flat rows.
#pragma once

#include <vector>

#include "runtime/kv_store.h"

namespace longstride {

// One sequence's part of a pass. Its slots hold `chain` tokens in order, then one draft node for each
// of `parents` (an earlier node, or -1 for the end of the chain). `tokens` are those of its last slots:
// the slots before them are already cached.
struct Span {
  std::vector<int32_t> tokens;
  int chain;
  std::vector<int32_t> parents;
  std::vector<int32_t> pages;
  int wanted;  // how many of the last rows go on to the output
};

struct Row {
  int32_t token;
  int slot;
  int position;
};

struct Batch {
  // Throws std::invalid_argument for anything that would read or write out of bounds.
  Batch(std::vector<Span> spans, const KvStore& store, int vocabulary);

  std::vector<Span> spans;
  std::vector<Row> rows;
  std::vector<int> first_rows;  // of each span
  std::vector<int> wanted_rows;
  int longest = 0;  // the most slots of any span
};

}  // namespace longstride
