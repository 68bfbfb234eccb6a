"""What a recipe would choose for each option that is not given, found without the network."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from trl_ext.options.defaults import ALTERNATIVES, merge
from trl_ext.scripts.parsing import Options
from trl_ext.webui.form.launch import launch_defaults
from trl_ext.webui.form.recipes import Recipe

# Recipes choose some defaults by the model. Where it cannot be looked at, they are asked about one of each kind.
STAND_INS = {
    "encoder-decoder": str(Path(__file__).parent / "stand_ins" / "encoder_decoder"),
    "causal": str(Path(__file__).parent / "stand_ins" / "causal"),
}
ALTERNATIVE_OF = ALTERNATIVES | {other: one for one, other in ALTERNATIVES.items()}
"""For an option, the one that says the same thing in another way."""


def recipe_defaults(recipe: Recipe, given: Options, reads_files: bool) -> dict[str, Options]:
    """The recipe's own defaults, for each kind of model that this one may be."""
    base, chosen = recipe.defaults | launch_defaults(given), merge(recipe.defaults, given)
    if not (adapt := recipe.adapt_defaults):
        return {"": base}
    if "model_revision" not in recipe.fields or (recipe.is_dialogue and not chosen.get("model_name_or_path")):
        return {"": merge(base, adapt(chosen))}

    def for_model(folder: str) -> Options:
        if recipe.is_dialogue:
            return merge(base, _by_tokenizer(adapt, folder, (Path(folder) / "config.json").stat().st_mtime_ns))
        return merge(base, adapt(chosen | _only_data(folder)))

    with suppress(Exception):  # a half-typed name, or a config that transformers cannot read, is a model unknown
        if reads_files and (folder := local_folder(chosen["model_name_or_path"], chosen.get("model_revision"))):
            return {"": for_model(folder)}
    if recipe.is_dialogue:
        return {"pretrained": merge(base, recipe.pretrained_defaults), "trained here": base}
    return {kind: for_model(folder) for kind, folder in STAND_INS.items()}


def with_defaults(defaults: Options, given: Options) -> Options:
    """The options that the recipe's parser would hand to the dataclasses."""
    chosen = merge(defaults, given)
    if chosen.get("load_best_model_at_end") and chosen.get("eval_steps") and "save_steps" not in given:
        chosen["save_steps"] = chosen["eval_steps"]
    return chosen


def _only_data(folder: str) -> Options:
    """Typing a model's name must not run its code."""
    return {"model_name_or_path": folder, "model_revision": None, "trust_remote_code": False}


@lru_cache(maxsize=16)
def _by_tokenizer(adapt: Callable[[Options], Options], folder: str, changed_at: int) -> Options:
    """A tokenizer takes too long to load at each edit."""
    return adapt(_only_data(folder))


def local_folder(name: str, revision: str | None) -> str | None:
    if Path(name).is_dir():
        is_whole_model = (Path(name) / "config.json").is_file() and not (Path(name) / "adapter_config.json").exists()
        return name if is_whole_model else None
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return str(Path(cached).parent) if isinstance(cached, str) else None
