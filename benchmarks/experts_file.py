"""Writes a Q4_K_M file with random weights in Qwen3-30B-A3B's layer shapes, for any engine to time.

python benchmarks/experts_file.py TOKENIZER.gguf OUT.gguf [LAYERS]

The first file lends its tokenizer. Blocks are drawn directly, so no float model is ever held.
"""

import sys

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFWriter, LlamaFileType
from gguf import GGMLQuantizationType as Type

HIDDEN, INNER, EXPERTS, CHOSEN, HEADS, KV_HEADS, HEAD_SIZE = 2048, 768, 128, 8, 32, 4, 128
RANDOM = np.random.default_rng(0)


def blocks(kind, shape, deviation):
    """Random blocks whose weights have a mean of zero and about this standard deviation."""
    weights, size = GGML_QUANT_SIZES[kind]
    data = np.frombuffer(bytearray(RANDOM.bytes(int(np.prod(shape)) // weights * size)), np.uint8)
    data = data.reshape(-1, size)
    if kind == Type.Q4_K:  # each minimum equals its scale, and is worth half the range of the codes
        data[:, :4] = (np.array([1, 7.5]) * deviation / (4.6 * 37)).astype(np.float16).view(np.uint8)
        data[:, 8:12], data[:, 12:16] = data[:, 4:8], data[:, 12:16] % 16 * 17
    else:
        data[:, -2:] = np.array([deviation / (18.5 * 74)], np.float16).view(np.uint8)
    return data.reshape(*shape[:-1], -1)


def main(tokenizer, out, layers="8"):
    writer, fields = GGUFWriter(out, "qwen3moe"), GGUFReader(tokenizer).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_file_type(LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(int(layers))
    writer.add_context_length(32768)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(CHOSEN * INNER)
    writer.add_expert_feed_forward_length(INNER)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)

    def matrix(name, kind, *shape, deviation=0.02):
        writer.add_tensor(f"{name}.weight", blocks(kind, shape, deviation), raw_dtype=kind)

    def norm(name, size):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    vocabulary = len(fields["tokenizer.ggml.tokens"].data)
    # Large embeddings keep tokens apart through the layers, so that they choose different experts.
    matrix("token_embd", Type.Q4_K, vocabulary, HIDDEN, deviation=2)
    norm("output_norm", HIDDEN)
    matrix("output", Type.Q6_K, vocabulary, HIDDEN)
    for index in range(int(layers)):
        layer, finer = f"blk.{index}.", (Type.Q6_K, Type.Q4_K)[index % 2]  # Q4_K_M has half of each
        for name, size in (("attn", HIDDEN), ("ffn", HIDDEN), ("attn_q", HEAD_SIZE), ("attn_k", HEAD_SIZE)):
            norm(f"{layer}{name}_norm", size)
        matrix(layer + "attn_q", Type.Q4_K, HEADS * HEAD_SIZE, HIDDEN)
        matrix(layer + "attn_k", Type.Q4_K, KV_HEADS * HEAD_SIZE, HIDDEN)
        matrix(layer + "attn_v", finer, KV_HEADS * HEAD_SIZE, HIDDEN)
        matrix(layer + "attn_output", Type.Q4_K, HIDDEN, HEADS * HEAD_SIZE)
        router = RANDOM.normal(0, 0.02, (EXPERTS, HIDDEN)).astype(np.float32)
        writer.add_tensor(layer + "ffn_gate_inp.weight", router)
        matrix(layer + "ffn_gate_exps", Type.Q4_K, EXPERTS, INNER, HIDDEN)
        matrix(layer + "ffn_up_exps", Type.Q4_K, EXPERTS, INNER, HIDDEN)
        matrix(layer + "ffn_down_exps", finer, EXPERTS, HIDDEN, INNER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
