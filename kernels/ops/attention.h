// Attention of a block of queries over one head's pages, each key and value read once for all of them.
//
// Each chunk of positions has its own softmax, and the chunks' results are merged from first to last. One
// thread merges as it goes, and several leave their chunks to `merge_chunks`: the arithmetic is the same.
#pragma once

#include "ops/attention_f16.h"
#include "ops/attention_q8.h"

namespace longstride {
namespace {

void store_key_value(const HeadCache& cache, int slot, const float* key, const float* value, float* scratch) {
  uint8_t* page = page_of(cache, slot / kPageSlots);
  switch (cache.format) {
    case KvFormat::q8:
      return ByteAttention::store_slot(page, cache.head_size, slot % kPageSlots, key, value, scratch);
    case KvFormat::f16:
      return HalfAttention::store_slot(page, cache.head_size, slot % kPageSlots, key, value);
  }
}

// What a merge multiplies the earlier result by, and the later, so that both have the same top score.
struct MergeFactors {
  float earlier;
  float later;
};

LS_INLINE MergeFactors merge_factors(Partial merged, Partial next) {
  if (merged.total() == 0 || next.total() == 0) return {};
  const float top = max(merged.top(), next.top());
  const Floats factors = exp_nonpositive(Floats{merged.top() - top, next.top() - top});
  return {factors[0], factors[1]};
}

LS_INLINE void merge(Partial merged, Partial next, MergeFactors factors) {
  if (next.total() == 0) return;
  if (merged.total() == 0) {
    std::memcpy(merged.sums, next.sums, (next.padded_size + 2) * sizeof(float));
    return;
  }
  for (int d = 0; d < merged.padded_size; d += kPanel) {
    LS_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      float* sums = merged.sums + d + i;
      store(sums, fma(load(next.sums + d + i), splat(factors.later), load(sums) * factors.earlier));
    }
  }
  merged.top() = max(merged.top(), next.top());
  merged.total() = next.total() * factors.later + merged.total() * factors.earlier;
}

void write_output(const HeadCache& cache, Partial merged, const Query& query) {
  float total = merged.total();
  if (query.sink) {
    // A sink far above every score makes the total infinite, and so the output zero.
    const float lead = *query.sink - merged.top(), decay = exp_nonpositive(-abs(splat(lead)))[0];
    total += lead < 0 ? decay : 1 / decay;
  }
  if (cache.format == KvFormat::q8) {
    ByteAttention::rotate_back(merged.sums, merged.padded_size);
    total *= float(hadamard_order(merged.padded_size));
  }
  for (int d = 0; d < cache.head_size; d += kLanes) {
    // Masked slots can flip the sign of a zero; adding +0 settles it.
    store_some(query.output + d, cache.head_size - d, load(merged.sums + d) / total + 0.0f);
  }
}

template <class Attention>
void attend_with(const AttentionTask& task, float* memory) {
  const AttentionScratch scratch(task, memory);
  Attention attention(task, scratch);
  for (int q = 0; q < task.count; ++q) scratch.partial(scratch.merged, q).total() = 0;
  for (int index = task.first_chunk; index < task.end_chunk; ++index) {
    const Chunk chunk(task, index);
    float* partials = task.partials ? task.partials + (index - task.first_chunk) * task.count * scratch.stride
                                    : scratch.latest;
    if (chunk.end_page == 0) {
      for (int q = 0; q < task.count; ++q) scratch.partial(partials, q).total() = 0;
      continue;
    }
    attention.attend(chunk, partials);
    if (task.partials) continue;
    MergeFactors factors[kQueryBlock];  // in a loop of their own, where the exponentials overlap
    for (int q = 0; q < task.count; ++q) {
      factors[q] = merge_factors(scratch.partial(scratch.merged, q), scratch.partial(partials, q));
    }
    for (int q = 0; q < task.count; ++q) {
      merge(scratch.partial(scratch.merged, q), scratch.partial(partials, q), factors[q]);
    }
  }
  for (int q = 0; !task.partials && q < task.count; ++q) {
    write_output(task.cache, scratch.partial(scratch.merged, q), task.queries[q]);
  }
}

void attend(const AttentionTask& task, float* scratch) {
  switch (task.cache.format) {
    case KvFormat::q8:
      return attend_with<ByteAttention>(task, scratch);
    case KvFormat::f16:
      return attend_with<HalfAttention>(task, scratch);
  }
}

void merge_chunks(const HeadCache& cache, float* partials, size_t stride, int chunks, const Query& query) {
  const int padded_size = round_up(cache.head_size, kPanel);
  const Partial merged{partials, padded_size};
  for (int i = 1; i < chunks; ++i) {
    const Partial next{partials + i * stride, padded_size};
    merge(merged, next, merge_factors(merged, next));
  }
  write_output(cache, merged, query);
}

}  // namespace
}  // namespace longstride
