"""Finds, checks and sizes a model's vision encoder. Its matrices are packed at the first picture."""

import hashlib
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longstride import _native
from longstride.cache import pages_for
from longstride.checkpoints import Checkpoint, Config, GgufCheckpoint, Tensor, layout
from longstride.checkpoints.gguf_model.projector import Projector, find_projector
from longstride.checkpoints.opening import local_path
from longstride.engine.picture_encoder import KEPT_BYTES, PictureEncoder
from longstride.errors import ModelError, OptionError
from longstride.graph.smoothing import SmoothedWeights
from longstride.graph.vision import VisionGraph
from longstride.identity import model_digest
from longstride.loading.options import EngineOptions
from longstride.models import Decoder
from longstride.models.vision import read_vision
from longstride.models.vision.encoder import MAX_PATCHES, PATCHES, VECTORS, Markers, VisionEncoder
from longstride.text import Tokenizer

# Releases of transformers nest an encoder's tensors in several ways. The encoders read the shortest names.
_RENAMINGS = (
    (re.compile(r"^model\."), ""),
    (re.compile(r"^(?:language_model\.)+(?=visual\.)"), ""),
    (re.compile(r"^vision_tower\.vision_model\."), "vision_tower."),
    (re.compile(r"^embed_vision\.multimodal_embedder\."), "embed_vision."),
    (re.compile(r"^embed_vision\.(?=patch_|pos_)"), "vision_embedder."),
)
_FOR_PICTURES = ("vis", "embed_vision.", "connector.", "multi_modal_projector.")
_STAND_IN = "<pad>"  # for a slot token that lies past the vocabulary, as Gemma 3's does in GGUF files


@dataclass(frozen=True)
class NoVision:
    """Stands for the encoder of a model that reads no pictures, both before and after loading."""

    reason: str = ""  # a sentence, if the model has an encoder that cannot be used
    projector = None
    extra_rows = memory_bytes = 0

    def on(self, runtime: _native.Runtime) -> "NoVision":
        return self

    def close(self) -> None:
        """Has nothing to stop."""


@dataclass(frozen=True)
class VisionRecording:
    """An encoder that has been checked and recorded."""

    architecture: VisionEncoder
    graph: VisionGraph
    table: Tensor
    markers: Markers[str]
    slot_token: int
    two_way: bool  # some layer of the language model attends over a whole tile
    projector: Projector | None  # the file that it comes from, if that is not the model's own

    @property
    def extra_rows(self) -> int:
        """The rows by which one of the model's passes may grow, to take in a whole tile."""
        return self.architecture.max_tokens if self.two_way else 0

    @property
    def memory_bytes(self) -> int:
        """What pictures take: the encoder, its working memory and the encodings that are kept."""
        rows, table = self.architecture.max_patches, 4 * self.table.row_count * self.table.shape[-1]
        return self.graph.memory_bytes(rows) + pages_for(rows) * self.graph.page_bytes + table + KEPT_BYTES

    def digest(self) -> str:
        """Hashes what decides a picture's vectors and is not in the model's own digest."""
        weights = model_digest(self.projector) if self.projector else ""
        return hashlib.sha256(f"{self.architecture!r} {weights}".encode()).hexdigest()

    def on(self, runtime: _native.Runtime) -> "Vision":
        return Vision(self, PictureEncoder(self.architecture, self.graph, self.table, runtime))


@dataclass(frozen=True)
class Vision:
    """All that a loaded model needs to read pictures."""

    recording: VisionRecording
    encoder: PictureEncoder

    def close(self) -> None:
        self.encoder.close()


def find_vision(
    checkpoint: Checkpoint, decoder: Decoder, tokenizer: Tokenizer, options: EngineOptions
) -> VisionRecording | NoVision:
    """Records the model's encoder. If that is faulty the model still reads text, unless the user named it."""
    record = partial(_record, decoder=decoder, tokenizer=tokenizer, options=options)
    if options.mmproj is None or options.mmproj == "none":
        return NoVision("Pictures are turned off, by --mmproj none.")
    if options.mmproj != "auto":
        if not isinstance(checkpoint, GgufCheckpoint):
            raise OptionError(f"--mmproj is for a GGUF model, which {checkpoint.name} is not.")
        named = Projector(local_path(os.fspath(options.mmproj)), checkpoint)
        return record(named, named.processor)
    try:
        if isinstance(checkpoint, GgufCheckpoint):
            found = find_projector(checkpoint)
            return record(found, found.processor) if found else NoVision()
        if "vision_config" not in checkpoint.config:
            return NoVision()
        return record(_renamed(checkpoint), _processor(checkpoint.folder))
    except ModelError as error:
        return NoVision(str(error))


def _record(
    source: Checkpoint, processor: Config, *, decoder: Decoder, tokenizer: Tokenizer, options: EngineOptions
) -> VisionRecording:
    architecture = read_vision(source.config, processor)
    if not 0 < architecture.max_tokens <= architecture.max_patches <= MAX_PATCHES:
        raise ModelError(f"{source.name}: a tile must give some tokens, from at most {MAX_PATCHES} patches.")
    # Four bits would cost an encoder far more accuracy than time: its products are not bound by memory.
    weights = SmoothedWeights(source, options.weight_format() if options.weights == "bf16" else None)
    graph, table = VisionGraph(weights, options.kv_format()), architecture.position_table(weights)
    patches = graph.input(PATCHES, 3 * architecture.patch**2)
    graph.outputs[VECTORS] = architecture.record(graph, patches, decoder.hidden)
    tokens = [
        _marker_token(
            text, source.config.integer(key, None, minimum=0), is_slot, tokenizer, decoder.vocabulary
        )
        for text, key, is_slot in zip(
            architecture.markers, architecture.marker_keys, (False, True, False), strict=True
        )
    ]
    return VisionRecording(
        architecture,
        graph,
        table,
        Markers(*map(tokenizer.token_text, tokens)),
        slot_token=tokens[1],
        two_way=any(attention.whole_grids for attention in decoder.attentions.values()),
        projector=source if isinstance(source, Projector) else None,
    )


def _renamed(checkpoint: Checkpoint) -> Checkpoint:
    def rename(name: str) -> str:
        for pattern, replacement in _RENAMINGS:
            name = pattern.sub(replacement, name)
        return name

    tensors = {rename(name): partial(checkpoint.tensor, name) for name in checkpoint.tensor_names}
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(_FOR_PICTURES)}
    return Checkpoint(
        checkpoint.name, checkpoint.folder, checkpoint.config, Config({}, ""), own, (), checkpoint.stamps
    )


def _processor(folder: Path) -> Config:
    """Reads the image processor's settings, which transformers 5 nests in the processor's."""
    nested, own = (Config.read_optional(folder / name) for name in layout.PROCESSOR_FILES)
    return nested.section("image_processor") or own


def _marker_token(
    text: str, configured: int | None, is_slot: bool, tokenizer: Tokenizer, vocabulary: int
) -> int:
    for token in (tokenizer.token_id(text), configured, tokenizer.token_id(_STAND_IN) if is_slot else None):
        if token is not None and token < vocabulary and tokenizer.is_added(token):
            return token
    raise ModelError(f"The tokenizer has no token {text}, which pictures need.")
