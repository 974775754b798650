"""A repository's place in the Hugging Face cache, read without the network or the slow HTTP client."""

import uuid
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.layout import CONFIG, has_safetensors, is_gguf_only, weight_files
from longstride.errors import ModelError

# Other tools share the cache, and may have fetched the weights without these.
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class CachedRepository:
    def __init__(self, repo_id: str) -> None:
        self.cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        self.root = self.cache / f"models--{repo_id.replace('/', '--')}"
        self._main_ref = self.root / "refs" / "main"

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def complete_snapshot(self) -> Path | None:
        """The folder of the main branch, unless something is left to download.

        A file appears in a snapshot only once it is whole, so it is enough that it exists.
        """
        if (commit := self._main_commit()) is None:
            return None
        folder = self.snapshot(commit)
        needed = [CONFIG, *(file for file in TOKENIZER_FILES if not self._absence(commit, file).exists())]
        files = [path.name for path in folder.glob("*") if path.is_file()]
        if not has_safetensors(files):
            return None
        needed += weight_files(folder, files)
        return folder if all((folder / file).is_file() for file in needed) else None

    def gguf_file(self, quant: str | None, *, exactly: bool) -> Path | None:
        """The first file of a whole GGUF model that `quant` picks among those downloaded.

        Unless `exactly`, the repository may hold a better match. Each quantisation is fetched by itself,
        so an older snapshot may have one that the newest lacks.
        """
        try:
            main = self._main_commit()
            folders = sorted(
                self.root.glob("snapshots/*"), key=lambda path: (path.name != main, -path.stat().st_mtime)
            )
        except OSError:
            return None
        for folder in folders:
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            if (not exactly or naming.named(files, quant or "")) and (quant or is_gguf_only(files)):
                with suppress(ModelError):
                    return folder / naming.choose("", files, quant)[0]
        return None

    def record_absent(self, commit: str, file: str) -> None:
        """Notes that the repository has no such file, so that it is never looked for again."""
        marker = self._absence(commit, file)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def record_main(self, commit: str) -> None:
        self._main_ref.parent.mkdir(exist_ok=True)
        draft = self.root / f"main.{uuid.uuid4().hex}"
        draft.write_text(commit)
        draft.replace(self._main_ref)  # atomic, as another process may be reading it

    def _main_commit(self) -> str | None:
        try:
            return self._main_ref.read_text().strip()
        except OSError:
            return None

    def _absence(self, commit: str, file: str) -> Path:
        return self.root / ".no_exist" / commit / file
