"""The tables of docs/models.md, from what tests/conformance runs."""

import textwrap

import transformers as hf

from tests.conformance import architectures
from tests.processes import ROOT
from trl_ext.models.critic import NO_SEPARATE_CRITIC
from trl_ext.models.families import REFUSED
from trl_ext.models.fast.shortcuts import OFF_FOR, Shortcut

PATH = ROOT / "docs" / "models.md"
_HEADING = "## Families\n"


def _names(families):
    return ", ".join(f"`{name}`" for name in sorted(families))


def generate():
    usable = architectures.USABLE
    with_encoder = {name for name in usable if hf.AutoConfig.for_model(name).is_encoder_decoder}
    introduction = (
        f"Each is the `model_type` in a model's `config.json`. Of the {len(architectures.ARCHITECTURES)} in "
        f"transformers' tables, **{len(usable)} pass**, {len(REFUSED)} are refused, and "
        f"{len(architectures.UNTESTED)} cannot be built for the test. `make records` writes this section."
    )
    passing = {
        "causal": {*usable} - with_encoder,
        "encoder-decoder": with_encoder,
        "of these, sampled without a cache, which is slower": OFF_FOR[Shortcut.CACHE],
        "of these, with the value head alone, and no separate critic": {
            name.removesuffix("_text_model") for name in NO_SEPARATE_CRITIC
        },
    }
    refused = {reason: [name for name in REFUSED if REFUSED[name] == reason] for reason in REFUSED.values()}
    lines = [textwrap.fill(introduction, 120), "", "| passing | families |", "|---|---|"]
    lines += [f"| {kind} | {_names(families)} |" for kind, families in passing.items()]
    lines += ["", "| refused, since | families |", "|---|---|"]
    lines += [f"| {reason} | {_names(families)} |" for reason, families in refused.items()]
    lines += ["", *(f"`{name}` is untested: {reason}." for name, reason in architectures.UNTESTED.items())]
    prose = PATH.read_text(encoding="utf-8").partition(_HEADING)[0]
    return "\n".join([prose + _HEADING, *lines, ""])
