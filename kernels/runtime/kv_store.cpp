#include "runtime/kv_store.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace longstride {
namespace {

size_t layer_bytes(KvShape layer) {
  return layer.heads ? layer.heads * head_bytes(layer.format, layer.head_size)
                     : size_t(round_up(layer.head_size, kPanel)) * kPageSlots * sizeof(Half);
}

// Each copies one slot from a head's part of one page to that of another, or of the same.
void copy_f16_slot(const uint8_t* source, int from, uint8_t* target, int to, int size) {
  for (int d = 0; d < size; ++d) {
    std::memcpy(target + (d * kPageSlots + to) * sizeof(Half),
                source + (d * kPageSlots + from) * sizeof(Half), sizeof(Half));
  }
  for (size_t at = key_halves(size) * sizeof(Half); at < head_bytes(KvFormat::f16, size);
       at += kPageSlots * kLine) {
    std::memcpy(target + at + to * kLine, source + at + from * kLine, kLine);
  }
}

void copy_q8_slot(const uint8_t* source, int from, uint8_t* target, int to, int size) {
  // The two rows of scales are laid out as the steps of keys are: four bytes for each slot.
  constexpr size_t kRow = kPageSlots * kStep;
  const size_t values = kKvScaleBytes + size_t(round_up(size, kGroup)) * kPageSlots;
  for (size_t at = 0; at < values; at += kRow)
    std::memcpy(target + at + to * kStep, source + at + from * kStep, kStep);
  source += from / kStep * kRow + from % kStep;
  target += to / kStep * kRow + to % kStep;
  for (size_t at = values; at < head_bytes(KvFormat::q8, size); at += kKvBlockBytes) {
    for (int d = 0; d < kPanel; ++d) target[at + d * kStep] = source[at + d * kStep];
  }
}

}  // namespace

KvStore::KvStore(std::vector<KvShape> layers, int pages)
    : layers_(std::move(layers)), pages_(pages), page_bytes_(0) {
  if (layers_.empty() && pages == 0) return;  // an encoder's, which keeps nothing
  page_bytes_ = page_bytes(layers_);
  require(pages > 0 && size_t(pages) < (size_t{1} << 61) / page_bytes_, "the page count is out of range");
  size_t start = 0;
  for (KvShape layer : layers_) {
    layer_starts_.push_back(start);
    start += layer_bytes(layer);
  }
  memory_ = reserve_memory(pages * page_bytes_);
}

size_t KvStore::page_bytes(const std::vector<KvShape>& layers) {
  require(!layers.empty() && layers.size() <= 1 << 16, "the layer count is out of range");
  size_t bytes = 0;
  for (KvShape layer : layers) {
    require(layer.heads >= 0 && layer.heads <= 1 << 16 && layer.head_size > 0 && layer.head_size <= 1 << 16,
            "a layer's head count or head size is out of range");
    bytes += layer_bytes(layer);
  }
  // An odd number of heads' worth, or one head's pages would all compete for the same cache sets.
  const size_t head = head_bytes(layers[0].format, layers[0].head_size);
  return bytes + (bytes % (2 * head) == 0 ? head : 0);
}

HeadCache KvStore::head(int layer, int head, const int32_t* page_table) const {
  const KvShape shape = layers_[layer];
  return {page(0) + layer_starts_[layer] + head * head_bytes(shape.format, shape.head_size), page_bytes_,
          page_table, shape.head_size, shape.format};
}

Half* KvStore::vector(int layer, const int32_t* page_table, int slot) const {
  return reinterpret_cast<Half*>(page(page_table[slot / kPageSlots]) + layer_starts_[layer]) +
         slot % kPageSlots * round_up(layers_[layer].head_size, kPanel);
}

void KvStore::check_table(const std::vector<int32_t>& page_table, int64_t slots) const {
  require(layers_.empty() || int64_t(page_table.size()) * kPageSlots >= slots, "the page table is too short");
  for (int32_t index : page_table) require(index >= 0 && index < pages_, "a page is outside the cache");
}

void KvStore::copy_page(int from, int to) {
  check_table({from, to}, 0);
  if (from != to) std::memcpy(page(to), page(from), page_bytes_);
}

void KvStore::read_page(int index, std::span<uint8_t> out) const {
  check_table({index}, 0);
  require(out.size() == bytes_per_page(), "the buffer is not the size of a page");
  std::memcpy(out.data(), page(index), out.size());
}

void KvStore::write_page(int index, std::span<const uint8_t> bytes) {
  check_table({index}, 0);
  require(bytes.size() == bytes_per_page(), "the buffer is not the size of a page");
  std::memcpy(page(index), bytes.data(), bytes.size());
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
    const KvFormat format = layers_[layer].format;
    const auto copy_slot = format == KvFormat::q8 ? copy_q8_slot : copy_f16_slot;
    for (int head = 0; head < layers_[layer].heads; ++head) {
      const size_t start = layer_starts_[layer] + head * head_bytes(format, size);
      for (int depth = 0; depth < int(path.size()); ++depth) {
        const int from = chain + path[depth], to = chain + depth;
        if (from == to) continue;
        copy_slot(page(page_table[from / kPageSlots]) + start, from % kPageSlots,
                  page(page_table[to / kPageSlots]) + start, to % kPageSlots, size);
      }
    }
  }
}

}  // namespace longstride
