import json
import re
from pkgutil import resolve_name

import pytest

from tests.conformance.architectures import ARCHITECTURES
from tests.records import api_reference, form_outlines, model_table, option_reference, public_names


def test_no_public_name_is_lost_changed_or_added_unnoticed():
    promised, present = set(public_names.PATH.read_text().splitlines()), set(public_names.generate().splitlines())
    assert not sorted(promised - present), "Users' programs would break. If that is meant, say so in the changelog."
    assert not sorted(present - promised), "These become promises. If that is meant, run `make records`."


@pytest.mark.parametrize("reference", [option_reference, api_reference], ids=["options", "api"])
def test_the_reference_is_current(reference):
    assert reference.PATH.read_text(encoding="utf-8") == reference.generate(), "Run `make records`."


def test_the_table_of_models_is_current():
    """An older transformers lacks some of its families, and so has other totals."""
    page, expected = model_table.PATH.read_text(encoding="utf-8"), model_table.generate()
    listed = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (?:causal|encoder-decoder) \|.*", page, re.MULTILINE)))
    for lacking in {*listed} - {*ARCHITECTURES}:
        page = page.replace(f", `{lacking}`", "")
        page, expected = (re.sub(r"Of the \d+ .*? pass", "", text) for text in (page, expected))
    assert page == expected, "Run `make records`."


def test_the_web_forms_outlines_are_current():
    """Apart from the folded fields, of which another release of TRL has others."""

    def unfolded(text):
        stored, found = json.loads(text), {}
        for name, recipe in stored["recipes"].items():
            for key in " ".join(panel["common"] for panel in recipe["form"]["panels"]).split():
                field = stored["fields"][key]
                found[name, field["name"]] = field.get("help"), recipe["review"]["texts"].get(field["name"])
        return found

    assert unfolded(form_outlines.PATH.read_text()) == unfolded(form_outlines.generate()), "Run `make records`."


@pytest.mark.parametrize(
    "name",
    [
        *("estimator_defaults.estimator_defaults", "estimator_defaults.supervision_defaults", "lengths.fit_length"),
        *("model_options.is_encoder_decoder", "model_options.trains_adapter", "slate_run.train_and_report"),
    ],
)
def test_what_only_copies_of_earlier_recipes_import_is_still_there(name):
    assert callable(resolve_name(f"trl_ext.scripts.{name}"))
