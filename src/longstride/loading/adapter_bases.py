"""Shares a server's adapters among its models: each goes to the base that it names, or else fits."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

from longstride.checkpoints import downloads
from longstride.checkpoints.adapter import Adapter
from longstride.errors import ModelError, OptionError
from longstride.loading.adapters import names_model, open_adapter
from longstride.loading.options import EngineOptions
from longstride.loading.recording import open_target, record_plain


def share_adapters(
    options: EngineOptions, given: Sequence[str], found: Sequence[str]
) -> dict[str, EngineOptions]:
    """Returns each model's options, with its own adapters alone. `given` models come before `found` ones."""
    models, sources = [*given, *found], options.adapter_sources()
    if len(models) == 1:
        return {models[0]: options}
    if None in sources:
        raise OptionError(f"With several models, an adapter needs a name: --lora NAME={sources[None]}")
    bases = {name: _base(open_adapter(source, True), given, found) for name, source in sources.items()}
    return {
        model: options.with_adapters(
            {name: source for name, source in sources.items() if bases[name] == model}
        )
        for model in models
    }


def _base(adapter: Adapter, given: Sequence[str], found: Sequence[str]) -> str:
    """Of several formats of the named base, the first is taken. Several that only fit are an error."""
    for models, may_download in ((given, True), (found, False)):
        if named := [model for model in models if names_model(adapter, model)]:
            return adapter.config.base if adapter.config.base in named else named[0]
        with nullcontext() if may_download else downloads.forbidden():
            fitting = [model for model in models if _fits(adapter, model)]
        if len(fitting) > 1:
            raise OptionError(
                f"The adapter {adapter.name} fits {' and '.join(fitting)}, and names none of them. Put the "
                f"right one under 'base_model_name_or_path' in {adapter.config_path}."
            )
        if fitting:
            return fitting[0]
    base = f" It was made for {adapter.config.base}." if adapter.config.base else ""
    raise OptionError(f"The adapter {adapter.name} fits none of the models that are served.{base}")


def _fits(adapter: Adapter, model: str) -> bool:
    if names_model(adapter, model) is False:
        return False
    options = EngineOptions(drafters="none")
    try:
        target = open_target(model, options, progress=True)
        with closing(target.checkpoint):
            record_plain(replace(target, adapters={None: adapter}), options)
    except ModelError:  # a fault of the model's own is reported when it is planned
        return False
    return True
