"""Ollama's /api/tags, /api/ps and /api/show: the served models, as it describes its own."""

import hashlib
import json
import time
from typing import Self

from longstride.checkpoints.ollama_store import full_name
from longstride.protocols.fields import Body, Json
from longstride.protocols.ollama_reply import timestamp
from longstride.session.models import Models, Served

# Apps choose what to ask for by this number, so it is that of the Ollama whose API we speak.
API_VERSION = "0.24.0"

_CAPABILITIES = {"completion": "completion", "chat": "tools", "infill": "insert"}
_CAPABILITIES |= {"embedding": "embedding", "vision": "vision"}
_FOR_EVER = 100 * 365 * 86400  # seconds. The protocol has no way to say "never"


class NameBody(Body):
    model: str = ""

    @classmethod
    def read(cls, given: Json) -> Self:
        """Older clients call the model `name`. No other field is of use to these routes."""
        return super().read({"model": given.get("model") or given.get("name")})


def tags(models: Models) -> Json:
    """Leaves out rerankers. No route of Ollama's can use one, and its apps would offer it for a chat."""
    by_name = {full_name(name): (model, models.adapter_of(name)) for name, model in models.names.items()}
    return {
        "models": [
            _entry(name, model, adapter)
            | {"modified_at": _modified(model), "capabilities": _capabilities(model)}
            for name, (model, adapter) in by_name.items()
            if _capabilities(model)
        ]
    }


def running(models: Models) -> Json:
    return {
        "models": [
            _entry(full_name(model.name), model)
            | {
                "size": model.reserved,
                "size_vram": 0,
                "expires_at": timestamp(model.expires or time.time() + min(model.keep_alive, _FOR_EVER)),
                "context_length": model.card.context,
            }
            for model in models.served
            if model.status == "loaded"
        ]
    }


def show(model: Served, adapter: str | None) -> Json:
    about = model.card.about
    settings = [
        f"{name:<30} {json.dumps(each, ensure_ascii=False)}"
        for name, value in about.sampling.items()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    return {
        "modelfile": "",
        "parameters": "\n".join(settings),
        "template": about.template,
        "system": about.system,
        "details": _details(model, adapter),
        "model_info": {
            "general.architecture": about.family,
            "general.basename": model.name,
            "general.parameter_count": about.parameters,
            f"{about.family}.context_length": model.card.context,
            f"{about.family}.embedding_length": about.width,
        },
        "capabilities": _capabilities(model),
        "modified_at": _modified(model),
    }


def _entry(name: str, model: Served, adapter: str | None = None) -> Json:
    """Equal digests tell an app that two names are one model."""
    digest = hashlib.sha256(ascii((model.name, adapter, model.card.about.modified)).encode()).hexdigest()
    size, details = model.card.weight_bytes, _details(model, adapter)
    return {"name": name, "model": name, "size": size, "digest": digest, "details": details}


def _details(model: Served, adapter: str | None) -> Json:
    about = model.card.about
    billions = about.parameters / 1e9
    return {
        "parent_model": full_name(model.name) if adapter else "",
        "format": about.format,
        "family": about.family,
        "families": [about.family],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.2f}M",
        "quantization_level": about.quantization,
    }


def _capabilities(model: Served) -> list[str]:
    """Any model that chats can call tools, if need be in a generic format."""
    theirs = [name for ours, name in _CAPABILITIES.items() if ours in model.card.capabilities]
    return [*theirs, "thinking"] if model.card.about.reasons else theirs


def _modified(model: Served) -> str:
    return timestamp(model.card.about.modified)
