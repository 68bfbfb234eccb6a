"""The critic: a value head on the policy's hidden states, or a model of its own."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedModel

from trl_ext.errors import UsageError, about_option, check_format_version
from trl_ext.models.internals import unpartitioned_loading
from trl_ext.models.loading import Policy, load_config, naming_failure
from trl_ext.models.scoring import Batch, teacher_forced_inputs
from trl_ext.models.weights import fill_from_file, find_misfit

logger = logging.getLogger(__name__)

CRITIC_FILE = "critic.safetensors"
CRITIC_PREFIX = "critic."
_CRITIC_VERSION = 1
NO_SEPARATE_CRITIC = (
    "blt",
    "emu3_text_model",
    "encoder-decoder",
    "mllama_text_model",
    "seamless_m4t",
    "seamless_m4t_v2",
)


class _ValueHead(nn.Linear):
    """Starts at 0. It normalises its input, so that one learning rate suits models whose states differ in scale."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        # In bf16 a value near 1 moves in steps of 0.008, which is more than many sentences earn.
        with torch.autocast(input.device.type, enabled=False):
            return linear(layer_norm(input.float(), input.shape[-1:]), self.weight.float(), self.bias.float())


class Critic(nn.Module):
    """Values of the states in which the completion's tokens were chosen."""

    def __init__(self, head: nn.Module, backbone: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.head = head
        self.backbone = backbone
        self.trains_policy = True
        """Whether a value head's gradient flows into the policy; not while the critic warms up."""

    def forward(self, policy_states: Tensor | None, batch: Batch) -> Tensor:
        """`(valid tokens,)` values from the policy's `(valid tokens, width)` states, or from the batch itself."""
        if self.backbone is None:
            assert policy_states is not None
            states = policy_states if self.trains_policy else policy_states.detach()
        else:
            inputs, predicts = teacher_forced_inputs(self.backbone, batch, use_encoder_states=False)
            states = self.backbone(**inputs).last_hidden_state[:, -predicts.shape[1] :][predicts]
        return self.head(states)[:, 0].float()

    @property
    def kind(self) -> str:
        if self.backbone is None:
            return "value_head"
        return "model" if isinstance(self.head, _ValueHead) else "reward_model"

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write `weights`, this critic's whole tensors by name, with what is needed to build it again."""
        metadata = {"format_version": _CRITIC_VERSION, "kind": self.kind}
        if self.backbone is not None:
            metadata["config"] = self.backbone.config.to_json_string(use_diff=False)
        tensors = {name: weights[name] for name, _ in self.named_parameters()} | self._stored_buffers()
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        # Under one key: safetensors writes several in random order, and equal critics should be equal files.
        save_file(tensors, folder / CRITIC_FILE, {"critic": json.dumps(metadata)})

    def _stored_buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint sets, such as a router's bias."""
        stored = self.state_dict().keys()
        return {name: buffer for name, buffer in self.named_buffers() if name in stored}

    def _targets(self, folder: Path) -> dict[str, Tensor]:
        """What the file in `folder` is to fill. Buffers are optional in it."""
        with safe_open(folder / CRITIC_FILE, "pt") as file:
            saved = set(file.keys())
        buffers = {name: buffer for name, buffer in self._stored_buffers().items() if name in saved}
        return dict(self.named_parameters()) | buffers

    def check(self, folder: Path) -> None:
        """Refuse a folder whose critic is not like this one."""
        if not (folder / CRITIC_FILE).exists():
            raise UsageError(f"{folder} has no {CRITIC_FILE}. Resume from a checkpoint of a run with a critic.")
        saved_kind = _read_metadata(folder)["kind"]
        if saved_kind != self.kind:
            raise UsageError(
                f"The critic in {folder} is a {saved_kind} and this run's is a {self.kind}. "
                "Pass the critic_model_name_or_path of the run that saved it."
            )
        if problem := find_misfit(self._targets(folder), load_file(folder / CRITIC_FILE)):
            raise UsageError(
                f"The critic in {folder} does not fit this run's: {problem}. "
                "Pass the model and the critic_model_name_or_path of the run that saved it."
            )

    def load(self, folder: Path) -> None:
        self.check(folder)
        fill_from_file(self._targets(folder), folder / CRITIC_FILE)


def build_critic(policy: Policy, policy_folder: str, name: str | None, trust_remote_code: bool) -> Critic:
    """A value head for `policy`, or the model `name`. Either goes on from a critic saved in its folder."""
    folder = Path(name or policy_folder)
    saved = _read_metadata(folder) if (name or policy_folder) and (folder / CRITIC_FILE).exists() else {}
    was_separate = "config" in saved
    if name is None:
        critic = Critic(_ValueHead(policy.get_output_embeddings().in_features))
        if was_separate:
            logger.warning(
                "A new value head is trained. To use the critic in %s, set critic_model_name_or_path.", folder
            )
    else:
        with about_option("critic_model_name_or_path"), naming_failure("critic", name), unpartitioned_loading():
            critic = _rebuild(saved, trust_remote_code) if was_separate else _from_pretrained(name, trust_remote_code)
        _check_fits(critic.backbone, policy, name)
    if saved.get("kind") == critic.kind:
        critic.load(folder)
    return critic


def _read_metadata(folder: Path) -> dict[str, Any]:
    with safe_open(folder / CRITIC_FILE, "pt") as file:
        metadata: dict[str, Any] = json.loads((file.metadata() or {}).get("critic", "{}"))
    check_format_version(metadata.get("format_version"), _CRITIC_VERSION, folder / CRITIC_FILE)
    return metadata


def _from_pretrained(name: str, trust_remote_code: bool) -> Critic:
    config = load_config(name, trust_remote_code=trust_remote_code)
    if config.model_type in NO_SEPARATE_CRITIC:
        raise UsageError(
            f'Models of the family "{config.model_type}" cannot be a separate critic, since they do not give their '
            "last hidden states. Leave out critic_model_name_or_path, to use the value head.",
            option="critic_model_name_or_path",
        )
    is_reward_model = any(each.endswith("ForSequenceClassification") for each in config.architectures or ())
    loader = AutoModelForSequenceClassification if is_reward_model else AutoModel
    return _around(loader.from_pretrained(name, dtype="float32", trust_remote_code=trust_remote_code), is_reward_model)


def _rebuild(saved: dict[str, str], trust_remote_code: bool) -> Critic:
    settings: dict[str, Any] = json.loads(saved["config"], object_hook=_with_infinities)
    is_reward_model = saved["kind"] == "reward_model"
    loader = AutoModelForSequenceClassification if is_reward_model else AutoModel
    config = AutoConfig.for_model(**settings)
    return _around(loader.from_config(config, dtype="float32", trust_remote_code=trust_remote_code), is_reward_model)


def _with_infinities(value: dict[str, Any]) -> dict[str, Any] | float:
    """transformers writes one as `{"__float__": "Infinity"}`, and Mamba 2's config has one."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _around(model: PreTrainedModel, is_reward_model: bool) -> Critic:
    if not is_reward_model:
        config = model.config.get_text_config(decoder=True)
        width = getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT projects its last states
        return Critic(_ValueHead(width), model)
    head = getattr(model, "score", None) or getattr(model, "classification_head", None)
    if head is None or model.config.num_labels != 1:
        raise UsageError(
            f"{model.name_or_path} cannot start a critic, which needs a causal or encoder-decoder reward model with "
            "one output. Pass such a model, or a language model.",
            option="critic_model_name_or_path",
        )
    return Critic(head, model.base_model)


def _check_fits(backbone: PreTrainedModel, policy: Policy, name: str) -> None:
    is_causal = any(getattr(module, "is_causal", False) for module in backbone.modules())
    reads_ahead = not is_causal and backbone.config.model_type != policy.config.model_type
    if backbone.config.is_encoder_decoder != policy.config.is_encoder_decoder or reads_ahead:
        kind = "an encoder-decoder" if policy.config.is_encoder_decoder else "a causal"
        raise UsageError(
            f'The critic "{name}" is not {kind} model like the policy. Pass one, or use the value head.',
            option="critic_model_name_or_path",
        )
