// Compiled once per instruction set, with LONGSTRIDE_ISA naming it and LONGSTRIDE_ISA_HEADER its header.
#include LONGSTRIDE_ISA_HEADER

#include "kernels.h"
#include "ops/attention.h"
#include "ops/logits.h"
#include "ops/low_rank.h"
#include "ops/matmul.h"
#include "ops/matmul_superblocks.h"
#include "ops/pack.h"
#include "ops/quantize.h"
#include "ops/read.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"
#include "ops/span_attention.h"

namespace longstride::LONGSTRIDE_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .name = LONGSTRIDE_ISA_NAME,
    .pack_panel = pack_panel,
    .unpack_row = unpack_row,
    .quantize = quantize,
    .multiply_quantized = multiply_quantized,
    .quantize_super = quantize_super,
    .multiply_super = multiply_super,
    .multiply_bf16 = multiply_bf16,
    .shrink = shrink,
    .expand = expand,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .activate = activate,
    .rotate = rotate,
    .add = add,
    .multiply = multiply,
    .scale = scale,
    .soft_cap = soft_cap,
    .swiglu = swiglu,
    .geglu = geglu,
    .sigmoid_gate = sigmoid_gate,
    .clamped_swiglu = clamped_swiglu,
    .to_halves = to_halves,
    .from_halves = from_halves,
    .convolve = convolve,
    .delta_step = delta_step,
    .store_key_value = store_key_value,
    .attend = attend,
    .merge_chunks = merge_chunks,
    .attend_span = attend_span,
    .maximum = maximum,
    .find_at_least = find_at_least,
    .weigh = weigh,
    .weight_above = weight_above,
    .find_contender = find_contender,
    .read_memory = read_memory,
};

}  // namespace longstride::LONGSTRIDE_ISA
