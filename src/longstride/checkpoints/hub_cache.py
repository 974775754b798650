"""Finds a model in the Hugging Face cache, without the network. Only huggingface_hub writes there."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, resolve_revision, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from longstride.checkpoints import layout
from longstride.checkpoints.gguf_model import naming
from longstride.errors import ModelError


def repository_folder(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model")).absolute()


def cached_folder(repo_id: str, *, exactly: bool = True) -> Path | None:
    """Returns the main branch's snapshot, unless the repository's cached listing shows a gap in it.

    Earlier releases and some other tools cache no listing. Such a snapshot needs its weights and tokenizer
    and, if `exactly`, the files that would be lost without an error: the stop tokens and the chat template.
    """
    if not isinstance(config := try_to_load_from_cache(repo_id, layout.CONFIG), str):
        return None
    folder = Path(config).absolute().parent
    try:
        files = [file.path for file in get_cached_repo_tree(repo_id)]
    except errors.CachedRepoTreeNotFoundError:
        files, settings = _files_in(folder), folder / "tokenizer_config.json"
        expected = ["tokenizer.json", settings.name, *([layout.GENERATION_CONFIG] if exactly else [])]
        is_inline = settings.is_file() and b'"chat_template"' in settings.read_bytes()
        if exactly and not is_inline and "chat_template.json" not in files:
            expected.append("chat_template.jinja")
        # The cache also answers for a file that the repository is known to lack.
        if any(try_to_load_from_cache(repo_id, file) is None for file in expected):
            return None
    if not layout.has_safetensors(files) or not _holds(folder, layout.small_files(files)):
        return None
    return folder if _holds(folder, layout.weight_files(folder, files)) else None


def cached_gguf(repo_id: str, quant: str | None, *, exactly: bool = True) -> Path | None:
    """Returns the first file of a whole GGUF model that `quant` picks among those downloaded.

    Unless `exactly`, the repository may hold a better match. Each quantisation is fetched by itself,
    so an older snapshot may have one that the newest lacks.
    """
    try:
        main = resolve_revision(repo_id, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        main = None
    snapshots = repository_folder(repo_id).glob("snapshots/*")
    for folder in sorted(snapshots, key=lambda path: (path.name != main, -path.stat().st_mtime)):
        files = _files_in(folder)
        if (not exactly or naming.named(files, quant or "")) and (quant or layout.is_gguf_only(files)):
            with suppress(ModelError):
                return folder / naming.choose("", files, quant)[0]
    return None


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _holds(folder: Path, files: list[str]) -> bool:
    """Whether the files are downloaded. A file appears in a snapshot only once it is whole."""
    return all((folder / file).is_file() for file in files)
