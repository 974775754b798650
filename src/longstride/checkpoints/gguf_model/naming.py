"""Chooses GGUF files by their names. The same rules serve a folder and a repository's listing."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from longstride.errors import ModelError

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII | re.DOTALL)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
# Vision encoders and draft heads are published beside the models. macOS leaves a `._` file beside each copy.
_COMPANION = re.compile(r"mmproj|^(?:mtp-|eagle3-|dflash-|dspark-|\._)", re.IGNORECASE)
_PROJECTOR = re.compile(r"(?!\._).*mmproj", re.IGNORECASE)
# We round floats to 8 bits with less error than Q8_0 has, and F32 would only be a larger download.
_PROJECTOR_TYPES: dict[str | None, int] = {"F16": 0, "BF16": 1, "Q8_0": 2, "F32": 3}
_MAX_LISTED = 40


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def has_model(files: Collection[str]) -> bool:
    return bool(_models(files))


def choices(files: Collection[str]) -> list[str]:
    """Returns the shortest `quant` that picks each of the models among `files`."""
    return _choices(_models(files))


def shards(file: str) -> list[str]:
    """Returns every file of the model that `file` is part of, in order."""
    match = _SHARD.fullmatch(file)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [file]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def named(files: Collection[str], quant: str) -> list[str]:
    """Returns the first file of each model whose file name, or else quantisation, is exactly `quant`."""
    wanted = quant.upper()
    by_name = [file for file in files if wanted in (file.upper(), PurePosixPath(file).name.upper())]
    return _first_files(by_name) or [file for file in _models(files) if _label(file) == wanted]


def choose(place: str, files: Collection[str], quant: str | None) -> list[str]:
    """Returns the files of the one model that `quant` picks among those of a repository or folder."""
    matches = models = _models(files)
    if not models and not (quant and named(files, quant)):
        if any(".gguf.part" in file or ".gguf-split-" in file for file in files):
            raise ModelError(f"{place} has GGUF files that were cut into pieces. Join them with `cat` first.")
        raise ModelError(f"{place} has no GGUF model" + (f". Leave out ':{quant}'." if quant else "."))
    if quant is not None:
        part = re.compile(rf"(^|[-./]){re.escape(quant)}[-./]", re.IGNORECASE)
        matches = named(files, quant) or list(filter(part.search, models))
    if not matches:
        raise ModelError(f"{place} has no GGUF model '{quant}'. It has {_listing(models)}.")
    if len(matches) > 1:
        raise ModelError(
            f"{place} has several GGUF models{f' for {quant!r}' if quant else ''}: {_listing(matches)}. "
            f"Choose one, as in {place}:{_choices(matches)[0]}"
        )
    wanted = shards(matches[0])
    for file in wanted:
        if file not in files:
            raise ModelError(f"{place} lacks {file}, one of the model's {len(wanted)} parts.")
    return wanted


def projectors(files: Collection[str], model: str) -> list[str]:
    """Returns the mmproj files that may hold `model`'s vision encoder, the likeliest first.

    One that is named after another model does not count: a wrong encoder of the right shape gives nonsense.
    """
    family = _family(model)
    found = [file for file in _first_files(files) if _PROJECTOR.match(PurePosixPath(file).name)]
    alone = len({*map(_family, _models(files))}) <= 1
    return sorted(
        (file for file in found if alone or _family(file) in (family, "")),
        key=lambda file: (_family(file) != family, _PROJECTOR_TYPES.get(_label(file), len(_PROJECTOR_TYPES))),
    )


def _family(file: str) -> str:
    """What a file's name says of the model that it came from."""
    name = _QUANT.sub("", _SHARD.sub(r"\1\4", PurePosixPath(file).name).upper())
    return re.sub(r"MMPROJ|MODEL|GGUF|[^A-Z0-9]", "", name)


def _models(files: Collection[str]) -> list[str]:
    models = _first_files([file for file in files if not _is_companion(PurePosixPath(file))])
    # Qwen publishes some models both whole and in parts.
    whole = {file for file in models if not _SHARD.fullmatch(file)}
    return [file for file in models if file in whole or _SHARD.sub(r"\1\4", file) not in whole]


def _is_companion(file: PurePosixPath) -> bool:
    if _COMPANION.search(file.name) or file.parent.name.upper() == "MTP":
        return True
    # So is an importance matrix. A model made with one may say so too, but it also names its type.
    return "imatrix" in file.name.lower() and _label(file.name) is None


def _first_files(files: Collection[str]) -> list[str]:
    return sorted({_SHARD.sub(r"\1-00001-of-\3\4", file) for file in files if is_gguf(file)})


def _label(file: str) -> str | None:
    labels: list[str] = _QUANT.findall(file.upper())
    return labels[-1] if labels else None


def _choices(models: list[str]) -> list[str]:
    """Returns the shortest way to ask for each model."""
    labels = [_label(file) for file in models]
    return [
        label if label and labels.count(label) == 1 else file
        for label, file in zip(labels, models, strict=True)
    ]


def _listing(models: list[str]) -> str:
    choices = _choices(models)
    return ", ".join(choices[:_MAX_LISTED]) + (" and more" if len(choices) > _MAX_LISTED else "")
