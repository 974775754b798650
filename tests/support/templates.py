"""Chat templates by a family's short name: the real ones, and stand-ins for those that are not at hand."""

from tests.support.shared import shared_file

_FILES = {
    "gpt-oss": "openai-gpt-oss-120b",
    "mistral-3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "devstral": "unsloth-mistral-Devstral-Small-2507",
    "ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "lfm2": "LFM2-8B-A1B",
    "lfm2.5": "LFM2.5-Instruct",
    "granite4": "ibm-granite-granite-4.0",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
    "hermes3": "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "phi3": "microsoft-Phi-3.5-mini-instruct",
}
# Like the real ones, these take tools and have no place for calls.
_STAND_INS = {
    "phi4-mini": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
    "granite3": (
        "{% if tools %}Call these with <|tool_call|>: {{ tools | tojson }}{% endif %}{% for m in messages %}"
        "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
    ),
}
NAMES = [*_FILES, *_STAND_INS]


def chat_template(name):
    """`name` is one of NAMES, or that of a shared file."""
    return _STAND_INS.get(name) or shared_file(f"templates/{_FILES.get(name, name)}.jinja").read_text()
