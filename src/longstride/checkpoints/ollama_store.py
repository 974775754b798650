"""Finds models in Ollama's store, which is only ever read.

A tag is a small JSON manifest. It lists the model's layers, and each layer is a file in `blobs/` that is
named after its digest.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from longstride.checkpoints.config import Config
from longstride.checkpoints.stored import StoredModel
from longstride.errors import ModelError

PREFIX = "ollama:"

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the second is the Linux service's
_MANIFESTS = ("manifests-v2", "manifests")  # the newer layout first
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_LISTED = 20


@dataclass(frozen=True)
class Tag:
    """One tag of one model."""

    name: str  # as `ollama list` shows it, such as llama3.2:latest
    store: Path
    manifest: Path

    def layers(self, kind: str) -> list[Path]:
        """Returns the files of one kind of layer, such as `model`, `system` or `params`."""
        return [self._blob(entry) for entry in self._entries() if entry.get("mediaType") == _LAYER + kind]

    def weights(self) -> Path:
        """Returns the GGUF file, and refuses a model that is more, or other, than that."""
        name = PREFIX + self.name
        if self.layers("adapter"):
            raise ModelError(f"{name} has an adapter in Ollama's store, from where it cannot be applied.")
        if not (files := self.layers("model")):
            kept = "is stored for Ollama's MLX engine" if self.layers("tensor") else "has no GGUF file here"
            raise ModelError(f"{name} {kept}. Pull a tag of it that is GGUF, such as one ending in q4_K_M.")
        if not os.path.lexists(files[0]):
            raise ModelError(f"{name} lacks its file {files[0]}. Run `ollama pull {self.name}`.")
        return files[0]

    def details(self) -> Config:
        """Returns what Ollama noted of the model, such as the `renderer` that makes its prompts."""
        config = self._read().section("config")
        return Config.read(self._blob(config)) if "digest" in config else config

    def _read(self) -> Config:
        """Reads the manifest. A tag may list one for each of Ollama's engines, of which one takes GGUF."""
        manifest = Config.read(self.manifest)
        if not (choices := _objects(manifest, "manifests")):
            return manifest
        chosen = next((choice for choice in choices if choice.get("runner") == "llamacpp"), choices[0])
        return Config.read(self._blob(chosen))

    def _entries(self) -> list[Config]:
        return _objects(self._read(), "layers")

    def _blob(self, entry: Config) -> Path:
        if not (match := _DIGEST.fullmatch(entry.text("digest"))):
            raise ModelError(f"{self.manifest} has a damaged digest. Run `ollama pull {self.name}`.")
        return self.store / "blobs" / f"sha256-{match[1]}"


def find(name: str) -> Tag:
    """Returns the model that `ollama:NAME[:TAG]` stands for. As in Ollama, case makes no difference."""
    given = name.removeprefix(PREFIX)
    if not given:
        raise ModelError("Name a model in Ollama's store, as in ollama:llama3.2")
    models = list(_tags())
    for model in models:
        if model.name.lower() == full_name(given).lower():
            return model
    places = " or ".join(map(str, _stores()))
    for store in _stores():
        try:
            os.listdir(store / "blobs")  # noqa: PTH208 (only its error is of use)
        except PermissionError:
            raise ModelError(
                f"Cannot read Ollama's store in {store}: permission denied. Join the group that owns it."
            ) from None
        except OSError:
            pass
    if not models:
        raise ModelError(f"There are no Ollama models in {places}. OLLAMA_MODELS names another folder.")
    names = ", ".join(model.name for model in models[:_MAX_LISTED]) + " and more" * bool(models[_MAX_LISTED:])
    raise ModelError(f"Ollama has no model {given} in {places}. It has {names}. `ollama pull` gets others.")


def stored_models() -> Iterator[StoredModel]:
    """Yields the models that have a GGUF file. Those of Ollama's cloud have none."""
    for tag in _tags():
        with suppress(ModelError, OSError):
            yield StoredModel.of(PREFIX + tag.name, [tag.weights()])


def full_name(name: str) -> str:
    """Writes a name as `ollama list` does: with its tag, and without Ollama's own host or `library/`."""
    for start in (PREFIX, *(f"{host}/" for host in _OWN_HOSTS), "library/"):
        name = name.removeprefix(start)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")  # Ollama trims it so too
    return [Path(os.path.expanduser(path)) for path in ([chosen] if chosen else _USUAL_STORES)]  # noqa: PTH111


def _tags() -> Iterator[Tag]:
    """Yields every tag once, in order of name. Its path is HOST/NAMESPACE/MODEL/TAG."""
    found: dict[str, Tag] = {}
    for store in _stores():
        for folder in _MANIFESTS:
            with suppress(OSError):
                for path in (store / folder).glob("*/*/*/[!.]*"):
                    name = full_name("{}/{}/{}:{}".format(*path.parts[-4:]))
                    if name.isprintable() and path.is_file():
                        found.setdefault(name.lower(), Tag(name, store, path))
    return (model for _, model in sorted(found.items()))


def _objects(config: Config, key: str) -> list[Config]:
    items = config.get(key) or []
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ModelError(f"{config.source}: '{key}' must be a list of objects.")
    return [Config(item, config.source) for item in items]
