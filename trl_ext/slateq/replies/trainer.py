"""Training a Q head, on a frozen language model, to choose among that model's samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback, set_seed

from trl_ext.data.chats import end_of_turn_id
from trl_ext.data.documents import Documents
from trl_ext.data.files import fingerprint, with_row_numbers
from trl_ext.errors import UsageError
from trl_ext.evaluation.comparison import Comparison
from trl_ext.evaluation.examiner import Examiner
from trl_ext.evaluation.report import Report, Table
from trl_ext.evaluation.statistics import Examination
from trl_ext.generation.environment import Environment, check_history
from trl_ext.generation.generator import Generator
from trl_ext.generation.inputs import build_prompt_encoder, load_model_and_tokenizer
from trl_ext.generation.pool import Environments
from trl_ext.models.loading import Policy
from trl_ext.models.snapshots import snapshot
from trl_ext.options.defaults import intervals
from trl_ext.options.rules import refuse_if_set
from trl_ext.rewards.combined import RewardSet, environment
from trl_ext.rewards.managers import Manager
from trl_ext.rewards.texts import RewardFunction
from trl_ext.runs.resuming import resolve_defaults
from trl_ext.slateq.checks import check_launch
from trl_ext.slateq.learning.losses import candidate_loss
from trl_ext.slateq.model.observations import Observation, select_rows
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.ranker_config import RankerConfig
from trl_ext.slateq.model.replies import ReplyReader
from trl_ext.slateq.replies.candidates import Candidates, Record, Turns, rewards_of
from trl_ext.slateq.replies.config import RerankConfig
from trl_ext.slateq.replies.picking import rules_of
from trl_ext.slateq.replies.reward import as_reward, weighted_rewards
from trl_ext.training.judged import JudgedTrainer
from trl_ext.training.summarizing import as_prompts, document_defaults, fit_to_references, holds_documents

_COLUMNS = ("reward", "rouge1", "rouge2", "rougeL", "length", "loops", "cut_off", "invented")
_FOR_NO_GAIN = "Sample from more rows. If the oracle is near greedy, change temperature or raise num_generations."
_FOR_JUNK = "Add a reward that charges for what rose. For outputs that are cut off, raise max_completion_length."


class RerankTrainer(JudgedTrainer):
    """Trains a `Ranker` to choose among the samples of a frozen language model. See docs/reranking.md.

    Args:
        model: A causal or encoder-decoder model, its id or its folder. A loaded one is copied, with any adapter merged.
        reward_funcs: As for `PPOTrainer`. In an environment they are optional.
        args: The options.
        train_dataset: Rows with a "prompt". In an environment each row is one episode, and needs no prompt.
        eval_dataset: Held-out rows, in the same form.
        processing_class: The tokenizer. By default, the model's own.
        environment_factory: Makes an `Environment`, for episodes of several turns.
        examiner: What evaluation measures beside the reward.
        callbacks: As for `transformers.Trainer`.
    """

    method, main_metric = "SlateQ", "reward"
    watched = ("td_loss", "eval_reward", "eval_rouge1")
    loss_is_scaled_for_ga = False
    _saves_renamed_weights = False

    def __init__(
        self,
        model: str | Path | Policy,
        reward_funcs: RewardFunction | str | Sequence[RewardFunction | str] = (),
        args: RerankConfig | None = None,
        *,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        environment_factory: Callable[[], Environment] | None = None,
        examiner: Examiner | None = None,
        callbacks: list[TrainerCallback] | None = None,
    ) -> None:
        args, self._has_environment = args or RerankConfig(), environment_factory is not None
        _check_arguments(args, train_dataset, eval_dataset, self._has_environment)
        rewards = _reward_set(reward_funcs, args, self._has_environment)
        set_seed(args.seed)
        source = str(model) if isinstance(model, str | Path) else snapshot(model)
        policy, tokenizer = load_model_and_tokenizer(source, processing_class, None, args)
        policy = snapshot(policy, in_place=True)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        defaults = {"logging_steps": 0.05} | intervals(args.given, eval_dataset is not None)
        if holds_documents(train_dataset):
            examiner = examiner or Examiner("summary" if "summary" in train_dataset.column_names else None)
            defaults |= document_defaults(policy.config.is_encoder_decoder) | {"max_completion_length": None}
        args = resolve_defaults(args, defaults)
        self.examiner = examiner or Examiner()
        train_dataset = as_prompts(train_dataset, "train_dataset", tokenizer)
        fit_to_references(args, train_dataset, self.examiner.reference_column, tokenizer)
        check_history(self._has_environment and args.keep_history, policy.config.is_encoder_decoder)
        encoder = replace(build_prompt_encoder(args, policy, tokenizer), may_be_empty=self._has_environment)
        environments = Environments(environment_factory)
        if environments.have_tools:
            raise UsageError("A ranker picks among replies, and calls no tools. Give the environment a step(text).")
        rows = environments.as_rows(train_dataset, "train_dataset") if self._has_environment else train_dataset
        self._rows = encoder.check(with_row_numbers(rows), "train_dataset")
        self._ranker = _new_ranker(policy, tokenizer, args, self._rows[0]["prompt"])
        super().__init__(
            self._ranker,
            args,
            train_dataset=range(len(self._rows)),
            eval_dataset=eval_dataset,
            data_collator=lambda episodes: {"episodes": np.array(episodes)},
            callbacks=callbacks,
        )
        check_launch(self.accelerator)
        self._loaded_from.append(policy.name_or_path)
        generator = Generator(policy, encoder, args, self.accelerator, self._placed_model)
        self._candidates = Candidates(generator, args, rewards, self.examiner, environments)
        self.evaluator = self._candidates.evaluator
        self.eval_dataset = self.evaluator.for_trainer(eval_dataset)
        self._note_training_rows(self._rows)
        self.note_overlap(self.eval_dataset, "validation")
        self._turns: Turns | None = None
        self._sampled: dict[str | None, tuple[Observation, list[list[Record]]]] = {}

    # Learning

    def _begin_run(self, checkpoint: Path | None) -> None:
        """Sample, once the run is accepted."""
        super()._begin_run(checkpoint)
        if self._turns is None:
            self._turns = turns = self._candidates.to_learn_from(self._rows, rules_of(self._ranker)["random"])
            self._ranker.config.reward_scale = _spread(turns.rewards, self._has_environment)
            assert isinstance(self._ranker.text, ReplyReader)
            self._ranker.text.fit(turns.observation)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        turns, scale = self._turns, self._ranker.config.reward_scale
        assert turns is not None
        rows = np.flatnonzero(np.isin(turns.episode, inputs["episodes"]))
        q_values = model(select_rows(turns.observation, rows), q_only=True).q_values
        goes_on = q_values.new_tensor(np.append(np.diff(turns.episode[rows]) == 0, False))
        next_values = goes_on * q_values.detach().amax(1).roll(-1)
        targets = q_values.new_tensor(turns.rewards[rows]) + self.args.discount * next_values[:, None]
        errors = candidate_loss(q_values / scale, targets / scale)
        # A Gaussian prior, spread over all that is known. The mean reward is free of it.
        weights = [each for name, each in self._ranker.q_head.named_parameters() if name != "user_terms.bias"]
        prior = sum(each.square().sum() for each in weights) / np.isfinite(turns.rewards).sum()
        self._means.add("td_loss", errors.item())
        return self._require_finite(errors + self.args.head_penalty * prior / 2)

    # Evaluating

    def _checked(self, dataset: Any, name: str) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise UsageError("There is nothing to evaluate. Pass one datasets.Dataset as eval_dataset.")
        return self.evaluator.checked(dataset, name)

    def _documents(self, rows: Any) -> Documents:
        return self.evaluator.documents(rows)

    def _examine(self, rows: Dataset, split: str) -> Examination:
        return self.evaluator.examination(self._chosen(rows, "pick"), rows, self.weights_step)

    def comparison(self, eval_dataset: Dataset | None = None, split: str = "eval") -> dict[str, Any]:
        """Compare the ranker's picks with the other ways to one output, and write both to `predictions/`.

        Args:
            eval_dataset: Rows to use in place of the trainer's own.
            split: Their name in the files of predictions.

        Returns:
            The `ways` and `gain_over` of `report.json`, with greedy as `before`, the pick as `after`, and their `gain`.
        """
        rows = self._checked(self.eval_dataset if eval_dataset is None else eval_dataset, split)
        return self._compare(rows, split, 1).figures

    def _compare(self, rows: Dataset, split: str, tries: int) -> Report:
        args, step = self.args, self.weights_step
        plain = "plain" if args.eval_temperature or args.eval_num_beams > 1 else "greedy"
        names = [*rules_of(self._ranker), *["oracle"] * (not self._has_environment)]
        with self._as_served():
            records = {plain: self._candidates.plain(rows)} | {name: self._chosen(rows, name) for name in names}
        for name, its_step in ((plain, 0), ("pick", step)) if args.should_save else ():
            self.evaluator.write_predictions(records[name], f"{split}-step-{its_step}", step > 0)
        ways = {name: self.evaluator.examination(each, rows, step) for name, each in records.items()}
        places = (f"for {plain} outputs", f"for the picks of step {step}")
        over = {name: Comparison(each, ways["pick"], tries, places) for name, each in ways.items() if name != "pick"}
        figures = over[plain].figures | {"ways": {name: each.metrics for name, each in ways.items()}}
        figures["gain_over"] = {name: each.figures["gain"] for name, each in over.items()}
        metric, lines = "rouge1" if self.examiner.reference_column else "reward", []
        for name, way in ways.items():
            lead = over[name].gains[metric].in_words() if name in over else None
            lines.append([name.replace("_", " "), *map(way.metrics.get, _COLUMNS), lead])
        title = f"{self._title(split)}, step {step}: one output of {args.num_generations} samples"
        table = Table(title, ["chosen by", *_COLUMNS, f"the pick's lead in {metric}"], lines)
        verdict, advice = over[plain].verdict(), _FOR_JUNK if over[plain].junk_changes(1) else _FOR_NO_GAIN
        examples = over[plain].examples((plain, "pick")) if split != "test" else []
        report = Report.of(verdict._replace(advice=[advice] * (verdict.sign < 1)), figures, [table, *examples])
        report.outputs = over[plain].changed_outputs()
        return report

    def _chosen(self, rows: Dataset, way: str) -> list[Record]:
        rules = rules_of(self._ranker)
        if self._has_environment:
            return [record for record, _ in self._candidates.played(rows, rules[way])]
        if (key := fingerprint(rows)) not in self._sampled:
            self._sampled[key] = self._candidates.sampled(rows)
        offered, groups = self._sampled[key]
        is_oracle = way == "oracle"
        chosen = np.nan_to_num(rewards_of(groups), nan=-np.inf).argmax(1) if is_oracle else rules[way](offered)
        return [group[index] for group, index in zip(groups, chosen, strict=True)]

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("A ranker predicts no labels. Call Reranker(trainer.model).generate(prompts).")

    def _saved_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._ranker.tokenizer


def _check_arguments(args: RerankConfig, train_dataset: Any, eval_dataset: Any, has_environment: bool) -> None:
    if not isinstance(args, RerankConfig):
        raise UsageError(f"args is a {type(args).__name__}. Pass a RerankConfig.")
    if not isinstance(train_dataset, Dataset) or not len(train_dataset):
        raise UsageError("train_dataset must be a datasets.Dataset with rows in it.")
    if not has_environment:
        refuse_if_set(args, args.OF_EPISODES, "without episodes", "Pass an environment_factory, or unset it.")
    if not isinstance(eval_dataset, Dataset | None):
        raise UsageError("eval_dataset must be one datasets.Dataset. Pass any others to `evaluate` or `comparison`.")
    if has_environment and args.keep_history and args.prompt_template:
        raise UsageError("prompt_template could not be told from the turns when serving. Put its text in the prompts.")
    settings: Any = args.model_init_kwargs or {}
    if str(settings.get("dtype", "float32")).removeprefix("torch.") != "float32" or "quantization_config" in settings:
        raise UsageError("A ranker holds its model in float32. Leave out dtype and quantization; bf16 speeds it up.")


def _reward_set(reward_funcs: Any, args: RerankConfig, has_environment: bool) -> RewardSet:
    given = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    if not (given or has_environment):
        raise UsageError("There is no reward. Pass reward_funcs, or an environment_factory.")
    return weighted_rewards([*map(as_reward, given)], args.reward_weights, [environment] * has_environment, Manager())


def _new_ranker(policy: Policy, tokenizer: PreTrainedTokenizerBase, args: RerankConfig, prompt: Any) -> Ranker:
    as_chat = not isinstance(prompt, str)
    end_of_turn = end_of_turn_id(tokenizer) if as_chat else None
    replies = {
        "count": args.num_generations,
        "usage": args.usage,
        "as_chat": as_chat,
        "generation_config": policy.generation_config.to_diff_dict(),
        "stop_id": tokenizer.eos_token_id if end_of_turn is None else end_of_turn,
    }
    backbone = policy.config.to_dict() | {"is_encoder_decoder": policy.config.is_encoder_decoder}
    settings = {"hidden_size": args.hidden_size, "learns_choice": False, "slate_optimizer": "top_k"}
    config = RankerConfig(text_inputs=["query", "item_texts"], backbone=backbone, replies=replies, **settings)
    ranker = Ranker(config, policy)
    assert ranker.text is not None
    ranker.text.tokenizer = tokenizer
    return ranker


def _spread(rewards: np.ndarray, has_environment: bool) -> float:
    """How much the rewards that are compared differ."""
    known = np.ma.masked_invalid(rewards)
    spread = (known if has_environment else known - known.mean(1, keepdims=True)).std()
    if not spread > 0:
        raise UsageError(
            "The candidates all earn the same, so there is nothing to choose by. Raise temperature, or look at the "
            "rewards with `trl-ext check`."
        )
    return float(spread)
