"""Finds a model in the Hugging Face cache, without the network. Only huggingface_hub puts files there."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, resolve_revision, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from longstride.checkpoints import layout
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.stored import StoredModel
from longstride.errors import ModelError

TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json")


def repository_folder(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model")).absolute()


def cached_weights(repo_id: str, revision: str | None) -> Path | None:
    """Returns the revision's snapshot if it has a config and all its weights. It may lack other files."""
    if not isinstance(config := try_to_load_from_cache(repo_id, layout.CONFIG, revision=revision), str):
        return None
    folder = Path(config).absolute().parent
    files = _files_in(folder)
    if not layout.has_safetensors(files):
        return None
    # The listing knows of an index that was not downloaded, and that may name further weights.
    if layout.WEIGHTS_INDEX in (_listing(repo_id, folder) or ()) and layout.WEIGHTS_INDEX not in files:
        return None
    return folder if set(layout.weight_files(folder, files)) <= set(files) else None


def cached_adapter(repo_id: str, revision: str | None) -> Path | None:
    """Returns the revision's snapshot if it has an adapter's config and weights."""
    config = try_to_load_from_cache(repo_id, layout.ADAPTER_CONFIG, revision=revision)
    folder = Path(config).absolute().parent if isinstance(config, str) else None
    return folder if folder and (folder / layout.ADAPTER_WEIGHTS).is_file() else None


def gaps(repo_id: str, folder: Path) -> list[str]:
    """Returns the small files that the repository's cached listing has and this snapshot lacks."""
    return [f for f in layout.small_files(_listing(repo_id, folder) or ()) if not (folder / f).is_file()]


def doubts(repo_id: str, folder: Path) -> list[str]:
    """Returns the files that a snapshot lacks, if the cache cannot tell whether the repository has them.

    Earlier releases, some other tools and some mirrors cache no listing. These are the tokenizer, and the
    files that would be lost without an error: those with the stop tokens and the chat template, or with an
    embedder's pooling, prompts and limit.
    """
    if _listing(repo_id, folder) is not None:
        return []
    expected = [TOKENIZER, _TOKENIZER_CONFIG, *_settings_files(folder)]
    # The cache also answers for a file that the repository is known to lack.
    return [f for f in expected if try_to_load_from_cache(repo_id, f, revision=folder.name) is None]


def _settings_files(folder: Path) -> tuple[str, ...]:
    """Returns the files in which a model of this kind may keep settings that change its answers."""
    if (folder / layout.MODULES).is_file():
        return layout.PIPELINE_FILES
    if Config.read(folder / layout.CONFIG).get("model_type") in layout.ENCODER_TYPES:
        return (layout.MODULES,)
    path, settings = folder / _TOKENIZER_CONFIG, Config({}, "")
    if path.is_file():
        settings = Config.read(path)
    has_template = settings.get("chat_template") or any((folder / f).is_file() for f in _TEMPLATES)
    return (layout.GENERATION_CONFIG, *(() if has_template else _TEMPLATES))


def cached_gguf(
    repo_id: str, quant: str | None, revision: str | None, *, exactly: bool = True
) -> Path | None:
    """Returns the first file of a whole GGUF model that `quant` picks among those downloaded.

    Unless `exactly`, which is for when the Hub cannot be asked, the repository may hold a better match.
    Each quantisation is fetched by itself, so an older snapshot of main may then supply one that the newest
    lacks.
    """
    try:
        commit = resolve_revision(repo_id, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        commit = None
    snapshots = list(repository_folder(repo_id).glob("snapshots/*"))
    if revision is not None or exactly:
        snapshots = [folder for folder in snapshots if folder.name == commit]
    else:
        pinned = _commits_of_other_refs(repo_id) - {commit}
        snapshots = [folder for folder in snapshots if folder.name not in pinned]
    for folder in sorted(snapshots, key=lambda path: (path.name != commit, -path.stat().st_mtime)):
        files = _files_in(folder)
        if (not exactly or naming.named(files, quant or "")) and (quant or layout.is_gguf_only(files)):
            with suppress(ModelError):
                return folder / naming.choose("", files, quant)[0]
    return None


def gaps_for_pictures(repo_id: str, model: Path) -> tuple[str, list[str]]:
    """Returns a cached model's commit, and the files for pictures that its listing has and it lacks."""
    folder = next(path for path in (model, *model.parents) if path.parent.name == "snapshots")
    listing = _listing(repo_id, folder) or ()
    if model == folder:
        return folder.name, [f for f in layout.PROCESSOR_FILES if f in listing and not (folder / f).exists()]
    listed = naming.projectors(listing, model.relative_to(folder).as_posix())
    return folder.name, [] if any((folder / f).exists() for f in listed) else listed[:1]


def pin(repo_id: str, commit: str) -> None:
    """Marks a snapshot as fetched by its hash. With no ref, it would pass for an older snapshot of main."""
    ref = repository_folder(repo_id) / "refs" / commit
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.write_text(commit)


def stored_models() -> Iterator[StoredModel]:
    """Yields each whole model that opens with no revision given. A damaged repository hides no other."""
    for folder in Path(constants.HF_HUB_CACHE).glob("models--*"):
        repo_id = folder.name.removeprefix("models--").replace("--", "/")
        with suppress(ModelError, OSError, ValueError):
            if snapshot := cached_weights(repo_id, None):
                weights = layout.weight_files(snapshot, _files_in(snapshot))
                yield StoredModel.of(repo_id, (snapshot / file for file in weights))
        with suppress(OSError, ValueError):
            files = {file for snapshot in folder.glob("snapshots/*") for file in _files_in(snapshot)}
            for quant in naming.choices(files):
                if first := cached_gguf(repo_id, quant, None, exactly=False):
                    yield StoredModel.of(
                        f"{repo_id}:{quant}", map(first.with_name, naming.shards(first.name))
                    )


def _commits_of_other_refs(repo_id: str) -> set[str]:
    refs = repository_folder(repo_id) / "refs"
    return {(refs / name).read_text().strip() for name in _files_in(refs) if name != "main"}


def _listing(repo_id: str, folder: Path) -> list[str] | None:
    try:
        return [file.path for file in get_cached_repo_tree(repo_id, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _files_in(folder: Path) -> list[str]:
    """Lists what is downloaded. A file appears in a snapshot only once it is whole."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
