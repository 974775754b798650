// The table of single-threaded kernels that each instruction set fills in.
// Every entry gives the same bits on every instruction set, and each row's result depends on that row alone.
#pragma once

#include "layout.h"

namespace longstride {

// Up to 32 rows of a checkpoint's matrix: row-major, and possibly unaligned.
struct SourceRows {
  const uint8_t* data;
  Dtype dtype;
  int rows;
  int columns;
};

// One head of one sequence, in the paged cache.
struct HeadCache {
  Half* base;  // this head's part of page 0
  size_t page_halves;
  const int32_t* pages;  // the sequence's page table
  int head_size;
};

// Slots [0, chain) hold a sequence in order. Slot chain + i holds draft node i, whose parent is an
// earlier node, or -1 for the end of the chain.
struct Query {
  const float* vector;
  float* output;
  int slot;
  int position;
};

constexpr int kQueryBlock = 48;  // queries that share one read of the keys; 12 KB of L1 at head size 64

struct AttentionTask {
  HeadCache cache;
  const Query* queries;  // in slot order
  int count;
  int chain;
  const int32_t* parents;
  int window;  // positions seen, the query's own included
  float scale;
  int first = 0;  // earlier positions hold no keys
};

// One token's update of up to 32 columns of a delta-net head's state, which is [key_size][32].
struct DeltaStep {
  const float* from;
  float* to;  // may be `from`
  const float* key;
  const float* query;
  int key_size;
  const float* value;
  int columns;
  float decay;
  float beta;
};

LS_INLINE constexpr size_t score_stride(int slots) {
  return size_t(round_up(slots, kPageSlots)) + 16;  // the extra line spreads rows over cache sets
}
LS_INLINE constexpr size_t attention_scratch_floats(int slots, int head_size) {
  return kQueryBlock * (score_stride(slots) + size_t(round_up(head_size, kPanel)));
}

// Tokens rank by logit, with ties to the lower id.
struct Rank {
  float logit;
  int32_t token;
};

// The noise of one position, from which each token's follows.
struct NoiseKey {
  uint32_t first;
  uint32_t second;
};

// A 32-bit counter-based generator, for scalars and vectors alike. Each round is a bijection.
template <class Words>
LS_INLINE Words noise_bits(Words token, NoiseKey key) {
  Words x = (token ^ key.first) * 0x9E3779B1u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu + key.second;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  x = (x ^ (x >> 16)) * 0x27D4EB2Fu;
  return x ^ (x >> 15);
}

struct Kernels {
  const char* name;

  // Returns false if a weight is not finite, or too large for the format.
  bool (*pack_panel)(const SourceRows& source, Format format, uint8_t* panel);
  // With an `order`, column i goes to out[order[i]], or nowhere if that is negative.
  void (*unpack_row)(const uint8_t* panel, Layout layout, int channel, int columns, const int32_t* order,
                     float* out);

  // Group g of `x` goes to out[g * stride].
  void (*quantize)(const float* x, int n, Format format, Activations* out, size_t stride);
  // Each writes out[row][32], for at most kRowBlock rows. `next_panel`, if any, is prefetched, and
  // must be readable for as many bytes as `panel`.
  void (*multiply_quantized)(const uint8_t* panel, Layout layout, int columns, const Activations* x, int rows,
                             float* out, size_t out_stride, const uint8_t* next_panel);
  // `x` is [group][row][32].
  void (*multiply_bf16)(const uint8_t* panel, int columns, const float* x, int rows, float* out,
                        size_t out_stride);

  void (*rms_norm)(const float* x, const float* weight, int n, float epsilon, float* out);
  // `rotation` is n / 2 cosines, then n / 2 sines. Element i pairs with i + n / 2.
  void (*rotate)(const float* x, const float* rotation, int n, float* out);
  void (*add)(const float* a, const float* b, int n, float* out);
  void (*scale)(const float* x, float factor, int n, float* out);
  // cap * tanh(x / cap)
  void (*soft_cap)(const float* x, float cap, int n, float* out);
  // Each is a function of `gate`, times `up`: SiLU, GELU by its tanh formula, and the sigmoid.
  void (*swiglu)(const float* gate, const float* up, int n, float* out);
  void (*geglu)(const float* gate, const float* up, int n, float* out);
  void (*sigmoid_gate)(const float* gate, const float* up, int n, float* out);
  // Saturates, as the cache does. `out` has room for whole vectors.
  void (*to_halves)(const float* x, int n, Half* out);
  void (*from_halves)(const Half* x, int n, float* out);

  // SiLU of the sum over taps of inputs[tap][i] * weights[tap * stride + i].
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps, int n,
                   float* out);
  // state = decay * state; state += key x beta * (value - key . state); out = query . state
  void (*delta_step)(const DeltaStep& step, float* out);

  void (*store_key_value)(const HeadCache& cache, int slot, const float* key, const float* value);
  void (*attend)(const AttentionTask& task, float* scratch);

  // NaN if any element is.
  float (*maximum)(const float* x, int n);
  // The first i >= from with x[i] >= threshold, or n.
  int (*find_at_least)(const float* x, int from, int n, float threshold);
  // weights = exp((logits - top) / temperature). Returns their sum.
  double (*weigh)(const float* logits, int n, float top, float temperature, float* weights);
  // The weight of the tokens that rank above `rank`.
  double (*weight_above)(const float* logits, const float* weights, int n, Rank rank);
  // The first token >= from with logit >= floor whose weight / uniform noise may exceed `best`, or n.
  int (*find_contender)(const float* logits, const float* weights, int from, int n, float floor, NoiseKey key,
                        float best);

  // Reads `bytes` as `streams` interleaved runs and does nothing else: the limit that decoding approaches.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams);
};

}  // namespace longstride
