"""Writes models into a folder as Ollama stores them."""

import hashlib
import json

DETAILS = {"model_format": "gguf", "model_family": "llama", "model_type": "90K", "file_type": "F32"}


def write_blob(store, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest_of(store, gguf=None, details=DETAILS, **layers):
    """A layer is text, or a value to store as JSON."""
    contents = {"model": gguf.read_bytes()} if gguf else {}
    contents |= {kind: value.encode() if isinstance(value, str) else value for kind, value in layers.items()}
    return {
        "schemaVersion": 2,
        "config": write_blob(store, details),
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **write_blob(store, content)}
            for kind, content in contents.items()
        ],
    }


def add_model(store, tag, gguf=None, *, host="registry.ollama.ai", **layers):
    """`tag` is NAMESPACE/MODEL/TAG. Returns the manifest's path."""
    path = store / "manifests" / host / tag
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest_of(store, gguf, **layers)))
    return path
