// The input of one pass: several sequences' tokens as flat rows.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "runtime/kv_store.h"

namespace longstride {

// The slots of one tile of a picture, in reading order.
struct Grid {
  int start;
  int rows;
  int columns;

  int slots() const { return rows * columns; }
  int end() const { return start + slots(); }
};

// One sequence's part of a pass. Its slots hold `chain` tokens in order, then one draft node for each
// of `parents` (an earlier node, or -1 for the end of the chain). `tokens` are those of its last slots:
// the slots before them are already cached.
struct Span {
  std::vector<int32_t> tokens;
  int chain;
  std::vector<int32_t> parents;
  std::vector<int32_t> pages;
  int wanted;  // how many of the last rows go on to the output
  // For recurrent layers. The state holds the slots before `tokens`, and is left at the end of the chain.
  int state = 0;
  std::vector<std::pair<int, int>> saves = {};  // (a length of the chain, a state to copy it to there)
  std::vector<int32_t> shortlist = {};          // panels of the output head to score beside the common ones
  std::vector<int32_t> window_pages = {};       // as `pages`. Those that no row's window reaches may be any
  int adapter = 0;                              // whose updates its rows get; 0 is none
  std::vector<Grid> grids = {};                 // in order. They may lie past the chain's end

  int anchor() const { return chain < 2 ? 0 : chain - 2; }
  int first_slot() const { return chain + int(parents.size()) - int(tokens.size()); }
};

struct Row {
  int32_t token;
  int slot;
  int position;
  int parent_slot;  // -1 at the start of a sequence
  int span;
  int grid_end = 0;  // of the grid that it lies in, if any
  // Its position on each of three axes: in the text, and down and across a grid. Text moves along all three,
  // and a whole grid takes as many positions as its longer side.
  std::array<int, 3> axes = {};
};

constexpr int kMaxAdapters = 1 << 12;

// Consecutive rows that have the same adapter, and lie in one block of kRowBlock.
struct AdaptedRows {
  int adapter;
  int first;
  int count;
};

struct Batch {
  // Throws std::invalid_argument for anything that would read or write out of bounds.
  Batch(std::vector<Span> spans, const KvStore& store, int vocabulary);

  // The row in the batch that a row follows, or -1 if that one is cached.
  int parent_row(int row) const {
    const int parent = row - (rows[row].slot - rows[row].parent_slot);
    return parent >= first_rows[rows[row].span] ? parent : -1;
  }

  std::vector<Span> spans;
  std::vector<Row> rows;
  std::vector<int> first_rows;  // of each span
  std::vector<int> wanted_rows;
  std::vector<int> first_wanted;  // of each span, as an index into `wanted_rows`
  std::vector<AdaptedRows> adapted_rows;
  std::vector<AdaptedRows> adapted_wanted;  // the same among the wanted rows
};

}  // namespace longstride
