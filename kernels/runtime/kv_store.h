// The memory of the paged cache. Which page holds what is decided in Python.
#pragma once

#include <span>
#include <vector>

#include "kernels.h"
#include "runtime/memory.h"

namespace longstride {

// A layer with no heads holds one plain vector of `head_size` for each slot: a hidden state, for a drafter.
// Those are halves, whatever the format.
struct KvShape {
  int heads;
  int head_size;
  KvFormat format = KvFormat::q8;
};

// A page holds kPageSlots tokens of every layer, so memory is touched a page at a time.
class KvStore {
 public:
  KvStore(std::vector<KvShape> layers, int pages);

  static size_t page_bytes(const std::vector<KvShape>& layers);

  int pages() const { return pages_; }
  int layers() const { return int(layers_.size()); }
  KvShape shape(int layer) const { return layers_.at(layer); }
  HeadCache head(int layer, int head, const int32_t* page_table) const;
  Half* vector(int layer, const int32_t* page_table, int slot) const;

  void copy_page(int from, int to);

  // A page as opaque bytes, for the disk cache. Any thread may call these, while a pass works on other pages.
  size_t bytes_per_page() const { return page_bytes(layers_); }
  void read_page(int index, std::span<uint8_t> out) const;
  void write_page(int index, std::span<const uint8_t> bytes);

  // Moves the accepted draft nodes, an ascending path, from their scratch slots to the end of the chain.
  void keep_path(const std::vector<int32_t>& page_table, int chain, const std::vector<int32_t>& path);

  // Throws unless the table has room for `slots` and names only pages of this store.
  void check_table(const std::vector<int32_t>& page_table, int64_t slots) const;

 private:
  uint8_t* page(int index) const { return memory_.get() + index * page_bytes_; }

  std::vector<KvShape> layers_;
  std::vector<size_t> layer_starts_;
  int pages_;
  size_t page_bytes_;
  Memory memory_;
};

}  // namespace longstride
