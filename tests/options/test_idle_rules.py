"""What a dataclass declares of its idle options."""

from dataclasses import dataclass, fields
from typing import ClassVar

import pytest

from trl_ext import SlateQConfig
from trl_ext.commands.table import TRAINING
from trl_ext.errors import UsageError, declare_flags, in_a_command
from trl_ext.options import rules
from trl_ext.options.rules import Reasons, Rule, Rules
from trl_ext.scripts.model_options import ModelOptions


@dataclass
class Base:
    use_peft: bool = False
    lora_r: int = 8
    lora_alpha: int = 16
    rank: int | None = None
    compile: bool | None = None

    IDLE_ERRORS: ClassVar[Rules] = [Rule("use_peft", lambda c: c.use_peft, ("rank",))]
    UNSUPPORTED: ClassVar[Reasons] = {"hooks need the plain forward pass": ("compile",)}


@dataclass
class Derived(Base):
    model: str | None = None
    pooling: str = "mean"

    IDLE_ERRORS: ClassVar[Rules] = []
    IDLE_WARNINGS: ClassVar[Rules] = [
        Rule("use_peft", lambda c: c.use_peft, ("lora_",)),
        Rule("a model", lambda c: c.model, ("lora_r", "pooling")),
    ]


def test_an_option_is_named_with_its_first_need_alone():
    with pytest.warns(UserWarning) as caught:
        rules.warn_of_idle(Derived(lora_r=4, lora_alpha=4, pooling="first"))
    assert [str(each.message) for each in caught] == [
        "lora_alpha, lora_r: no effect without use_peft.",
        "pooling: no effect without a model.",
    ]


def test_a_class_keeps_the_rules_of_its_bases_and_zero_is_a_value():
    rules.refuse_idle(Derived(rank=0, use_peft=True))
    with in_a_command():
        declare_flags(["rank", "use_peft"], [])
        with pytest.raises(UsageError, match=r"^--rank has no effect without --use_peft\.") as refusal:
            rules.refuse_idle(Derived(rank=0))
    assert refusal.value.option == "rank"


def test_four_bit_settings_warn_without_four_bits():
    with pytest.warns(UserWarning, match="^bnb_4bit_quant_type: no effect without load_in_4bit"):
        ModelOptions("some/model", bnb_4bit_quant_type="fp4")


def test_switching_off_what_is_unset_asks_for_nothing():
    rules.refuse_unsupported(Derived(compile=False))
    assert SlateQConfig(include_num_input_tokens_seen=False).include_num_input_tokens_seen == "no"
    with pytest.raises(UsageError, match=r"^compile is not supported"):
        rules.refuse_unsupported(Derived(compile=True))


@pytest.mark.parametrize("recipe", TRAINING)
def test_every_rule_of_a_recipe_names_options_that_it_has(recipe):
    classes = TRAINING[recipe].load()["OPTIONS"]
    names = {spec.name for each in classes for spec in fields(each)}
    for rule in (rule for each in classes for rule in rules.rules_of(each, "IDLE_ERRORS", "IDLE_WARNINGS")):
        for name in rule.options:
            assert any(known.startswith(name) for known in names) if name.endswith("_") else name in names, name
