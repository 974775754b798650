"""Tiny embedders and rerankers, made and saved by transformers. Importing this imports torch."""

import json
import random
import string

import tokenizers
import torch
from tokenizers import models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.support.families import FULL, SLIDING, randomise
from tests.support.tokens import write_tokenizer

PIECES = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", ":", *string.ascii_lowercase]
PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
CLS, SEP = 2, 3
LIMIT = 200

_COMMON = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LIMIT,
}
_BERT = _COMMON | {"vocab_size": len(PIECES), "layer_norm_eps": 0.05}  # large, so that its loss would show
_FROM_2 = _BERT | {"max_position_embeddings": LIMIT + 2, "pad_token_id": 1}
_DECODER = _COMMON | {"vocab_size": 270, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 0.05}
FAMILIES = {
    "bert": _BERT,
    "xlm-roberta": _FROM_2 | {"type_vocab_size": 1},
    "mpnet": _FROM_2,
    "nomic_bert": _BERT,
    "qwen3": _DECODER,
    "gemma3_text": _DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 80, "layer_types": [SLIDING, FULL]},
}


def make_encoder(folder, family, *, scores=False, **settings):
    """Saves a transformer with its tokenizer, and returns it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **FAMILIES[family] | ({"num_labels": 1} if scores else {}) | settings
    )
    kind = AutoModelForSequenceClassification if scores else AutoModel
    model = randomise(kind.from_config(config, attn_implementation="eager"))
    for name, tensor in model.state_dict().items():
        if name.endswith(".bias"):  # or the biases would drown the text
            tensor.copy_(((tensor - 1) / 2).bfloat16())
    model.save_pretrained(folder)
    if "sliding_window" in FAMILIES[family]:  # transformers halves it as it reads it, and saves the half
        edit_json(folder / "config.json", sliding_window=FAMILIES[family]["sliding_window"])
    if "head_dim" in FAMILIES[family]:
        write_tokenizer(folder, bos=True)
    else:
        _write_word_pieces(folder, types=family != "xlm-roberta")
    return model


def write_stages(folder, pooling, *later, prompts=None, **pooling_settings):
    """Writes sentence-transformers' files. `later` names the stages after the pooling."""
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", *later])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode=pooling, **pooling_settings)
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts or {})
    return folder


def edit_json(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def text_of_length(tokens, seed=0):
    """Each letter is a token, of word pieces or of bytes."""
    return "".join(random.Random(seed + tokens).choices(string.ascii_lowercase, k=tokens))


def run(model, folder, text, pair=None):
    """Returns what transformers gives for a text or a pair."""
    encoding = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, pair)
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if any(encoding.type_ids) else {}
    return model(torch.tensor([encoding.ids]), **types)


def _write_word_pieces(folder, *, types):
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=1000))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if types else "[CLS] $A [SEP] [SEP] $B [SEP]",
        special_tokens=[("[CLS]", CLS), ("[SEP]", SEP)],
    )
    backend.add_special_tokens(PIECES[:4])
    backend.save(str(folder / "tokenizer.json"))
