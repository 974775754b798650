"""A byte-level tokenizer with a ChatML template. A byte's token id is its value."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>")
END_OF_TEXT, IM_START, EOS, BOS = range(256, 260)
FIRST_WORD = 260

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_tokenizer(folder, *, words=(), bos=False, template=CHATML):
    """Each of `words` is one token, from FIRST_WORD up. With `bos`, both tokenizer and template add one."""
    backend = Tokenizer(models.BPE(_byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIALS))
    backend.add_tokens([AddedToken(word, normalized=False) for word in words])
    config = {"eos_token": "<|im_end|>", "chat_template": template}
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
        config |= {"bos_token": "<s>", "chat_template": template and "{{ bos_token }}" + template}
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _byte_vocabulary():
    """Printable bytes stand for themselves, and the others for the characters from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
