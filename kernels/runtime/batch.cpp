#include "runtime/batch.h"

#include <algorithm>

#include "runtime/require.h"

namespace longstride {
namespace {

void add_adapted(std::vector<AdaptedRows>& runs, int adapter, int first, int count) {
  for (int row = first; adapter != 0 && row < first + count; ++row) {
    const bool continues = !runs.empty() && runs.back().adapter == adapter &&
                           runs.back().first + runs.back().count == row && row % kRowBlock != 0;
    if (!continues) runs.push_back({adapter, row, 0});
    ++runs.back().count;
  }
}

void check_grids(const std::vector<Grid>& grids) {
  int end = 0;
  for (const Grid& grid : grids) {
    require(std::min(grid.rows, grid.columns) >= 1 && int64_t{grid.rows} * grid.columns <= 1 << 15 &&
                grid.start >= end && grid.start <= 1 << 30,
            "a span's grids overlap, or are out of range");
    end = grid.end();
  }
}

void place_among(const std::vector<Grid>& grids, Row& row) {
  int position = row.position;
  for (const Grid& grid : grids) {
    if (row.position < grid.start) break;
    if (const int index = row.position - grid.start; index < grid.slots()) {
      position -= index;
      row.grid_end = grid.end();
      row.axes = {position, position + index / grid.columns, position + index % grid.columns};
      return;
    }
    position -= grid.slots() - std::max(grid.rows, grid.columns);
  }
  row.axes.fill(position);
}

}  // namespace

Batch::Batch(std::vector<Span> given, const KvStore& store, int vocabulary) : spans(std::move(given)) {
  for (const Span& span : spans) {
    require(span.chain >= 1 && span.chain <= 1 << 30, "a chain's length is out of range");
    require(span.parents.size() <= 1024, "a tree has more than 1024 nodes");
    const int slots = span.chain + int(span.parents.size());
    require(!span.tokens.empty() && span.tokens.size() <= size_t(slots),
            "a span's tokens do not fit its slots");
    const int count = int(span.tokens.size());
    require(span.wanted >= 0 && span.wanted <= count, "a span wants more rows than it has");
    require(span.adapter >= 0 && span.adapter <= kMaxAdapters, "a span's adapter is out of range");
    store.check_table(span.pages, slots);
    check_grids(span.grids);

    std::vector<int> node_positions;
    for (int32_t parent : span.parents) {
      require(parent >= -1 && parent < int(node_positions.size()), "a node must follow its parent");
      node_positions.push_back(parent < 0 ? span.chain : node_positions[parent] + 1);
    }
    const int index = int(first_rows.size());
    first_rows.push_back(int(rows.size()));
    first_wanted.push_back(int(wanted_rows.size()));
    add_adapted(adapted_rows, span.adapter, first_rows.back(), count);
    add_adapted(adapted_wanted, span.adapter, first_wanted.back(), span.wanted);
    for (int i = 0; i < count; ++i) {
      require(span.tokens[i] >= 0 && span.tokens[i] < vocabulary, "a token id is outside the vocabulary");
      if (i >= count - span.wanted) wanted_rows.push_back(int(rows.size()));
      const int slot = slots - count + i, node = slot - span.chain;
      rows.push_back(
          node < 0 ? Row{span.tokens[i], slot, slot, slot - 1, index}
                   : Row{span.tokens[i], slot, node_positions[node], span.chain + span.parents[node], index});
      place_among(span.grids, rows.back());
    }
  }
}

}  // namespace longstride
