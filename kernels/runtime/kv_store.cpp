#include "runtime/kv_store.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace longstride {
namespace {

size_t layer_halves(KvShape layer) {
  return layer.heads ? layer.heads * head_halves(layer.head_size)
                     : size_t(round_up(layer.head_size, kPanel)) * kPageSlots;
}

}  // namespace

KvStore::KvStore(std::vector<KvShape> layers, int pages)
    : layers_(std::move(layers)), pages_(pages), page_halves_(page_bytes(layers_) / sizeof(Half)) {
  require(pages > 0 && size_t(pages) < (size_t{1} << 60) / page_halves_, "the page count is out of range");
  size_t start = 0;
  for (KvShape layer : layers_) {
    layer_starts_.push_back(start);
    start += layer_halves(layer);
  }
  memory_ = reserve_memory(pages * page_halves_ * sizeof(Half));
}

size_t KvStore::page_bytes(const std::vector<KvShape>& layers) {
  require(!layers.empty() && layers.size() <= 1 << 16, "the layer count is out of range");
  size_t halves = 0;
  for (KvShape layer : layers) {
    require(layer.heads >= 0 && layer.heads <= 1 << 16 && layer.head_size > 0 && layer.head_size <= 1 << 16,
            "a layer's head count or head size is out of range");
    halves += layer_halves(layer);
  }
  // An odd number of heads' worth, or one head's pages would all compete for the same cache sets.
  const size_t head = head_halves(layers[0].head_size);
  return (halves + (halves % (2 * head) == 0 ? head : 0)) * sizeof(Half);
}

HeadCache KvStore::head(int layer, int head, const int32_t* page_table) const {
  const int size = layers_[layer].head_size;
  return {page(0) + layer_starts_[layer] + head * head_halves(size), page_halves_, page_table, size};
}

Half* KvStore::vector(int layer, const int32_t* page_table, int slot) const {
  return page(page_table[slot / kPageSlots]) + layer_starts_[layer] +
         slot % kPageSlots * round_up(layers_[layer].head_size, kPanel);
}

void KvStore::check_table(const std::vector<int32_t>& page_table, int64_t slots) const {
  require(int64_t(page_table.size()) * kPageSlots >= slots, "the page table is too short");
  for (int32_t index : page_table) require(index >= 0 && index < pages_, "a page is outside the cache");
}

void KvStore::copy_page(int from, int to) {
  check_table({from, to}, 0);
  if (from != to) std::memcpy(page(to), page(from), page_halves_ * sizeof(Half));
}

void KvStore::keep_path(const std::vector<int32_t>& page_table, int chain, const std::vector<int32_t>& path) {
  if (path.empty()) return;
  require(chain >= 0 && path[0] >= 0 &&
              std::adjacent_find(path.begin(), path.end(), std::greater_equal{}) == path.end(),
          "a path must ascend");
  check_table(page_table, int64_t{chain} + path.back() + 1);
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    const int size = layers_[layer].head_size;
    for (int depth = 0; layers_[layer].heads == 0 && depth < int(path.size()); ++depth) {
      std::memmove(vector(layer, page_table.data(), chain + depth),
                   vector(layer, page_table.data(), chain + path[depth]), size * sizeof(Half));
    }
    for (int head = 0; head < layers_[layer].heads; ++head) {
      const size_t start = layer_starts_[layer] + head * head_halves(size);
      for (int depth = 0; depth < int(path.size()); ++depth) {
        if (path[depth] == depth) continue;
        const int from = (chain + path[depth]) % kPageSlots, to = (chain + depth) % kPageSlots;
        const Half* source = page(page_table[(chain + path[depth]) / kPageSlots]) + start;
        Half* target = page(page_table[(chain + depth) / kPageSlots]) + start;
        for (int d = 0; d < size; ++d) target[d * kPageSlots + to] = source[d * kPageSlots + from];
        for (size_t at = key_halves(size); at < head_halves(size); at += kPageSlots * kPanel) {
          std::memcpy(target + at + to * kPanel, source + at + from * kPanel, kPanel * sizeof(Half));
        }
      }
    }
  }
}

}  // namespace longstride
