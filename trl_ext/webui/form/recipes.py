"""The shipped recipes, with their fields and presets."""

from collections.abc import Callable
from functools import cache

from trl_ext.commands.table import TRAINING, Command
from trl_ext.errors import UsageError
from trl_ext.options.run import RunOptions
from trl_ext.ppo import PPOConfig
from trl_ext.scripts.dialogue_options import DialogueData
from trl_ext.scripts.parsing import Options
from trl_ext.shipped import RECIPE_CONFIGS, RECIPES
from trl_ext.slateq.config import SlateQConfig
from trl_ext.webui.form.fields import fields_of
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


class Recipe:
    """What the form takes from a recipe's script."""

    def __init__(self, name: str, command: Command) -> None:
        script = command.load()
        self.name, self.script = name, RECIPES / command.target
        self.title = _TITLES.get(name, f"{name}: {command.summary}")
        self.description: str = script["__doc__"].splitlines()[0]
        self.main: Callable[[], None] = script["main"]
        self.classes: tuple[type, ...] = script["OPTIONS"]
        self.config_class: type = next(each for each in self.classes if issubclass(each, RunOptions))
        self.is_ppo = issubclass(self.config_class, PPOConfig)
        self.is_slateq = issubclass(self.config_class, SlateQConfig)
        self.is_dialogue = self.class_of(DialogueData) is not None
        self.defaults: Options = script["DEFAULTS"]
        self.adapt_defaults: Callable[[Options], Options] | None = script.get("adapt_defaults")
        self.pretrained_defaults = script.get("PRETRAINED_DEFAULTS", {}) | script.get("PRETRAINED_IMITATION", {})
        """What `adapt_defaults` gives a dialogue model that has an ordinary tokenizer."""
        fields = [field for each in (*self.classes, Launch) for field in fields_of(each)]
        self.fields = {field.name: field for field in fields if field.name not in SECRETS}
        configs = [path for path in sorted(RECIPE_CONFIGS.glob("*.yaml")) if _recipe_of(path.stem) == name]
        self.presets = {path.stem: path.read_text(encoding="utf-8") for path in configs}
        self.presets |= _PPO_PRESETS if name in ("summarize", "ppo") else {}

    def class_of(self, base: type) -> type | None:
        return next((each for each in self.classes if issubclass(each, base)), None)


def _recipe_of(config: str) -> str:
    """`summarize_rank_scitldr` is of summarize-rank, and not of summarize."""
    return max((name for name in TRAINING if config.replace("_", "-").startswith(f"{name}-")), key=len, default="")


@cache
def all_recipes() -> dict[str, Recipe]:
    return {name: Recipe(name, command) for name, command in TRAINING.items()}


def get_recipe(name: str) -> Recipe:
    if name not in all_recipes():
        raise UsageError(f'"{name}" is not a recipe. Choose one of: {", ".join(all_recipes())}.')
    return all_recipes()[name]
