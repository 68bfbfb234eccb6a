"""The shipped recipes, with their fields and presets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trl_ext.commands.table import TRAINING, Command
from trl_ext.errors import UsageError
from trl_ext.options.run import RunOptions
from trl_ext.ppo import PPOConfig
from trl_ext.scripts.dialogue_options import DialogueData
from trl_ext.scripts.parsing import Options
from trl_ext.shipped import RECIPE_CONFIGS, RECIPES
from trl_ext.slateq.config import SlateQConfig
from trl_ext.webui.form.fields import Field, fields_of
from trl_ext.webui.form.launch import Launch

_TITLES = {
    "summarize": "Summarize with PPO",
    "summarize-sft": "Summarize, supervised warm start",
    "summarize-rank": "Summarize, rank the samples",
    "ppo": "PPO on any prompts",
    "reward": "Reward model from labels",
    "dialogue": "Dialogue policy",
    "slateq": "SlateQ ranking",
}
_PPO_PRESETS = {
    "GRPO with a KL loss": "{adv_estimator: grpo, num_generations: 8, use_kl_in_reward: false, use_kl_loss: true}",
    "Reinforce++": "{adv_estimator: reinforce_plus_plus}",
    "LoRA on eight GPUs with ZeRO-2": "# accelerate_config: deepspeed_zero2\nuse_peft: true",
}
SECRETS = ("hub_token",)
"""The form neither shows nor stores these."""


@dataclass(frozen=True)
class Recipe:
    name: str
    title: str
    script: Path
    main: Callable[[], None]
    description: str
    classes: tuple[type, ...]
    defaults: Options
    adapt_defaults: Callable[[Options], Options] | None
    pretrained_defaults: Options
    """What `adapt_defaults` gives a dialogue model that has an ordinary tokenizer."""
    fields: dict[str, Field]
    presets: dict[str, str]
    """Each one's YAML."""

    def class_of(self, base: type) -> type | None:
        return next((each for each in self.classes if issubclass(each, base)), None)

    @property
    def config_class(self) -> type:
        return next(each for each in self.classes if issubclass(each, RunOptions))

    @property
    def is_ppo(self) -> bool:
        return issubclass(self.config_class, PPOConfig)

    @property
    def is_dialogue(self) -> bool:
        return self.class_of(DialogueData) is not None

    @property
    def is_slateq(self) -> bool:
        return issubclass(self.config_class, SlateQConfig)


@cache
def all_recipes() -> dict[str, Recipe]:
    return {name: _load(name, command) for name, command in TRAINING.items()}


def get_recipe(name: str) -> Recipe:
    if name not in all_recipes():
        raise UsageError(f'"{name}" is not a recipe. Choose one of: {", ".join(all_recipes())}.')
    return all_recipes()[name]


def _load(name: str, command: Command) -> Recipe:
    script = command.load()
    fields = [field for each in (*script["OPTIONS"], Launch) for field in fields_of(each) if field.name not in SECRETS]
    configs = sorted(RECIPE_CONFIGS.glob(f"{name.replace('-', '_')}_*.yaml"))
    presets = {path.stem: path.read_text(encoding="utf-8") for path in configs}
    return Recipe(
        name=name,
        title=_TITLES.get(name, f"{name}: {command.summary}"),
        script=RECIPES / command.target,
        main=script["main"],
        description=script["__doc__"].splitlines()[0],
        classes=script["OPTIONS"],
        defaults=script["DEFAULTS"],
        adapt_defaults=script.get("adapt_defaults"),
        pretrained_defaults=script.get("PRETRAINED_DEFAULTS", {}),
        fields={field.name: field for field in fields},
        presets=presets | (_PPO_PRESETS if name in ("summarize", "ppo") else {}),
    )
