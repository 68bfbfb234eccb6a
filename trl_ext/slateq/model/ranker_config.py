"""The stored description of a ranker's network."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from trl_ext.errors import check_format_version

_FORMAT_VERSION = 3


class RankerConfig(PreTrainedConfig):
    """The `config.json` of a `Ranker`.

    Args:
        **settings: `SlateQTrainer` fills them in from the data and from the `SlateQConfig` options of the same names.
    """

    model_type = "slateq_ranker"

    def __init__(self, **settings: Any) -> None:
        check_format_version(settings.pop("format_version", 1), _FORMAT_VERSION, "The ranker's config.json")
        self.format_version = _FORMAT_VERSION  # what an older version lacks has a default that ranks as it did
        # How each input is read: as that many numbers, as one of that many ids, or by the text model.
        self.feature_sizes: dict[str, int] = settings.pop("feature_sizes", {})
        self.vocabulary_sizes: dict[str, int] = settings.pop("vocabulary_sizes", {})
        self.text_inputs: list[str] = settings.pop("text_inputs", [])
        self.category_columns: dict[str, int] = settings.pop("category_columns", {})
        self.time_scales: list[float] = settings.pop("time_scales", [])  # of its history's windows, if it keeps one
        self.log_columns: dict[str, str] = settings.pop("log_columns", {})  # the names in its training logs

        self.hidden_size: int = settings.pop("hidden_size", 64)
        self.head_layers: int = settings.pop("head_layers", 1)
        self.reward_scale: float = settings.pop("reward_scale", 1.0)
        self.user_gain: float = settings.pop("user_gain", 1.0)
        self.null_value: str = settings.pop("null_value", "learned")
        self.choice_model: str = settings.pop("choice_model", "logit")
        self.learns_choice: bool = settings.pop("learns_choice", True)
        self.num_positions: int = settings.pop("num_positions", 0)
        self.support_threshold: float = settings.pop("support_threshold", 0.0)
        self.slate_optimizer: str = settings.pop("slate_optimizer", "exact")

        # From logs: the fields of `Serving`, and the discount, n_step and target that Q was trained with.
        self.serving: dict[str, Any] = settings.pop("serving", {})
        self.lookahead: dict[str, Any] | None = settings.pop("lookahead", None)
        self.has_baselines: bool = settings.pop("has_baselines", False)

        self.backbone: dict[str, Any] | None = settings.pop("backbone", None)
        self.cross_encoder: bool = settings.pop("cross_encoder", False)
        # Of a language model that reads its own replies: how it samples them, and how many.
        self.replies: Any = settings.pop("replies", None)
        self.keeps_query_end: bool = settings.pop("keeps_query_end", False)
        self.lora: dict[str, Any] | None = settings.pop("lora", None)
        self.freeze_backbone: bool = settings.pop("freeze_backbone", True)
        self.pooling: str = settings.pop("pooling", "mean")
        self.max_text_length: int = settings.pop("max_text_length", 128)
        self.text_cache_size: int = settings.pop("text_cache_size", 1_000_000)
        super().__init__(**settings)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would copy this module into each folder saved from then on."""

    @property
    def inputs(self) -> list[str]:
        return [*self.feature_sizes, *self.text_inputs, *self.vocabulary_sizes]

    @property
    def compares_texts(self) -> bool:
        return len(self.text_inputs) == 2

    def backbone_config(self) -> PreTrainedConfig:
        settings = dict(self.backbone or {})
        return AutoConfig.for_model(settings.pop("model_type"), **settings)
