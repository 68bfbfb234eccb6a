from types import SimpleNamespace

from trl_ext.options.rules import Rule, idle_notices

RULES = [
    Rule("use_peft", lambda c: c.use_peft, ("lora_", "use_dora")),
    Rule("a model", lambda c: c.model, ("lora_r", "pooling")),
]
NAMES = {"lora_r", "lora_alpha", "use_dora_too", "pooling"}


def test_a_rule_covers_its_names_and_prefixes():
    assert RULES[0].idle(SimpleNamespace(use_peft=False), NAMES) == {"lora_r", "lora_alpha"}
    assert RULES[0].idle(SimpleNamespace(use_peft=True), NAMES) == set()


def test_an_option_is_named_with_its_first_need_alone():
    assert idle_notices(RULES, SimpleNamespace(use_peft=False, model=None), NAMES) == [
        "lora_alpha, lora_r: no effect without use_peft.",
        "pooling: no effect without a model.",
    ]
