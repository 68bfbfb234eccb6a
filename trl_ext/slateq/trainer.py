"""SlateQ (Ie et al. 2019) on Trainer's loop, from an environment or from logs."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import TrainOutput

from trl_ext.errors import UsageError
from trl_ext.evaluation.report import Report
from trl_ext.evaluation.statistics import Examination
from trl_ext.options.defaults import intervals
from trl_ext.runs.checkpoints import began_with
from trl_ext.runs.resuming import resolve_defaults
from trl_ext.slateq import checks
from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.defaults import defaults_of_the_logs, log_defaults, simulator_defaults
from trl_ext.slateq.envs.environments import Environment, Users
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.evaluation.measures import evaluate_baselines, evaluate_policy
from trl_ext.slateq.evaluation.reports import report_on_logs, report_on_users
from trl_ext.slateq.learning.learner import Learner
from trl_ext.slateq.learning.sources import LogSource, OnlineSource, Source, best_slates, stream_seed
from trl_ext.slateq.learning.state_file import read_state, write_state
from trl_ext.slateq.logs.cells import Table
from trl_ext.slateq.logs.reading import as_logs
from trl_ext.slateq.logs.slate_logs import SlateLogs
from trl_ext.slateq.model.building import build_ranker, sample_logs, sample_users
from trl_ext.slateq.model.choice import ChoiceFunction
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.run_logs import RunLogs
from trl_ext.training.judged import JudgedTrainer

logger = logging.getLogger(__name__)


class SlateQTrainer(JudgedTrainer):
    """Trains a `Ranker` with SlateQ, in an environment or on click logs.

    The method is from Ie et al. (2019), arXiv 1905.12767. docs/slateq.md describes environments and logs.

    Args:
        model: A text model, its id or its folder; a `Ranker` to train further; or None, to read features and ids.
        args: The options.
        env: A Gymnasium environment, a vector one, or a function that makes one. Pass this or `train_dataset`.
        eval_env: Another such object, for evaluation. A function in `env` can serve for both.
        train_dataset: Logs, as a path, a `datasets.Dataset` or the result of `read_logs`.
        eval_dataset: Held-out logs, which decide what is served. By default, the latest fifth of `train_dataset`.
        choice_fn: A known choice model. From an observation, it returns the scores of the candidates
            `(batch, candidates)` and of no click `(batch,)`.
        processing_class: The text model's tokenizer. By default, its own.
        peft_config: A LoRA adapter to train on the text model.
        callbacks: As for `transformers.Trainer`.
        optimizers: As for `transformers.Trainer`.
    """

    method = "SlateQ"
    watched = ("episode_return", "td_error", "choice_loss", "eval_mean_return", "eval_ndcg", "eval_choice_ndcg")
    plotted = ("q_values", "q_no_click", "click_rate", "eval_log_likelihood")
    loss_is_scaled_for_ga = False
    _saves_renamed_weights = False

    def __init__(
        self,
        model: str | Path | PreTrainedModel | None = None,
        args: SlateQConfig | None = None,
        *,
        env: Environment | None = None,
        eval_env: Environment | None = None,
        train_dataset: Table | SlateLogs | None = None,
        eval_dataset: Table | SlateLogs | None = None,
        choice_fn: ChoiceFunction | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: LoraConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
    ) -> None:
        args = args or SlateQConfig()
        if isinstance(args, SlateQConfig) and isinstance(env, InterestEvolution) and not isinstance(model, Ranker):
            defaults = simulator_defaults(args.given, bool(env.time_limit))
            args = resolve_defaults(args, intervals(args.given, False) | defaults)
        checks.check_arguments(args, model, env, eval_env, train_dataset, choice_fn, processing_class, peft_config)
        self._logs = logs = RunLogs(train_dataset, eval_dataset, model, args)
        self._users: Users | None = None
        if logs.train is not None:
            args = _with_log_defaults(args, logs.train, evaluates=logs.reported is not None)
            if args.serve == "value":
                checks.warn_of_equal_slates(logs.train)
            sample = sample_logs(logs.train, args, logs.time_scales)
        else:
            assert env is not None
            self._users = Users(env, args.num_envs)
            sample = sample_users(self._users, args)
        self._eval_env = eval_env = env if eval_env is None and callable(env) else eval_env
        self._eval_users = None if eval_env is None else Users(eval_env, args.num_envs)
        self.main_metric = "ndcg" if eval_env is None else "mean_return"
        is_new = not isinstance(model, Ranker)
        if not isinstance(model, Ranker):
            model = build_ranker(model, processing_class, peft_config, choice_fn, sample, args)
        model.history, model.config.log_columns = logs.history, logs.columns
        checks.check_data(args, model, sample.observation, (logs.train, logs.reported), (self._users, self._eval_users))
        self._ranker: Ranker = model
        held_out = logs.reported or self._eval_users
        super().__init__(
            model, args, train_dataset=logs.train, eval_dataset=held_out, callbacks=callbacks, optimizers=optimizers
        )
        checks.check_launch(self.accelerator)
        logs.fit_baselines(model, args)
        self._settled_step = 0
        if is_new and logs.train is not None:
            logs.start_from_baselines(model, args)
        if args.metric_for_best_model is not None:
            args.check_best_metric(self.measure())
        self._source = self._new_source()

    def _new_source(self) -> Source:
        if self._users is not None:
            return OnlineSource(self.args, self._users, self._means.add)
        assert self._logs.train is not None
        return LogSource(self.args, self._logs.train)

    def _settle_serving(self) -> None:
        """Choose what the present weights serve. Ranks have the same weights and logs, so each chooses alone."""
        if self._users is None and self._settled_step != self.weights_step:
            self._settled_step = self.weights_step
            self._logs.decide_serving(self._ranker, self.args)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, and from logs choose what to serve. The arguments are those of `transformers.Trainer.train`."""
        self._settled_step = -1 if self.state.global_step else 0
        if self._users is not None:  # in an environment, the heads are put to the test as they learn
            self._ranker.config.serving, self._ranker.config.lookahead, self._ranker.baselines = {}, None, None
        output = super().train(*args, **kwargs)
        self._settle_serving()
        if self._users is None and self._logs.deciding is None and self.args.serve != "value":
            logger.warning("%s", " ".join(self._ranker.serving.reasons))
        return output

    # Batches

    def get_train_dataloader(self) -> DataLoader[int]:
        """Only the numbers of an epoch's batches: a loader reads ahead, and a batch depends on the latest weights."""
        if self.state.global_step:  # an earlier call of `train` has used the source
            self._source = self._new_source()
        return DataLoader(range(self._source.batches_per_epoch), generator=torch.Generator())  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader[int]) -> int:
        return len(dataloader) * self.args.per_device_train_batch_size * self.args.world_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Tensor], num_batches: int, device: Any
    ) -> tuple[list[Any], None]:
        step, source = self.state.global_step, self._source
        progress = step / self.state.max_steps
        epoch = step // -(-source.batches_per_epoch // self.args.gradient_accumulation_steps)
        source.advance(self._ranker, progress)
        return [{"batch": source.batch(epoch, int(next(epoch_iterator)), progress)} for _ in range(num_batches)], None

    # Learning

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args, ranker = self.args, self._ranker
            backbone_rate = args.backbone_learning_rate
            if backbone_rate is None:
                backbone_rate = 2e-4 if ranker.config.lora else 2e-5
            decayed, groups = set(self.get_decay_parameter_names(ranker)), {}
            for name, parameter in ranker.named_parameters():
                if parameter.requires_grad:
                    rate = backbone_rate if name.startswith("text.") else args.learning_rate
                    decay = args.weight_decay + args.q_weight_decay * name.startswith("q_head.")
                    groups.setdefault((rate, decay * (name in decayed)), []).append(parameter)
            optimizer_class, settings = self.get_optimizer_cls_and_kwargs(args, ranker)
            self.optimizer: torch.optim.Optimizer = optimizer_class(
                [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
                **settings,
            )
        return self.optimizer

    def _before_wrapping(self) -> None:
        self._learner = Learner(self._ranker, self.args, 0 if self.train_dataset is None else len(self.train_dataset))

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        batch = inputs["batch"]
        self._learner.catch_up(self.state.global_step)
        lesson = self._learner.study(model, batch)
        self._learn_on_batch(lesson.for_callbacks)
        loss = self._require_finite(self._learner.loss(lesson))
        self._source.sampler.update(batch.rows, lesson.errors.numpy(force=True))
        for name, (total, count) in lesson.sums().items():
            self._means.add(name, total, count)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and isinstance(self._source, OnlineSource):
            self._means.add("slates_shown", self._source.slates_shown * self.args.world_size)
        super().log(logs, start_time)

    # Evaluating

    def measure(self, eval_dataset: Table | SlateLogs | None = None) -> dict[str, float]:
        """Metrics on the held-out logs, and the mean return of fresh users in `eval_env`, whichever were given."""
        args, ranker, users = self.args, self._ranker, self._eval_users
        logs = self._logs.reported if eval_dataset is None else self._checked(eval_dataset, "eval")
        if logs is None and users is None:
            raise UsageError("There is nothing to evaluate on. Pass eval_dataset or eval_env to SlateQTrainer.")
        metrics: dict[str, float] = {}
        self._settle_serving()
        if self.accelerator.is_main_process:  # so each row counts once
            with torch.random.fork_rng(devices=[]):  # a user's environment may draw from torch
                if logs is not None:
                    metrics |= self._logs.measure(ranker, logs, args)
                if users is not None:
                    policy = partial(best_slates, ranker, slate_size=users.slate_size)
                    metrics |= evaluate_policy(users, policy, args.eval_episodes, stream_seed(args.seed, "evaluation"))
        return dict(broadcast_object_list([metrics])[0])

    def _checked(self, dataset: Table | SlateLogs, name: str) -> SlateLogs:
        logs = as_logs(dataset, self._ranker.config.log_columns)
        self._ranker.check_inputs(logs.observation)
        if self._ranker.config.time_scales:
            logs.require_times()
        return logs

    def _examine(self, rows: SlateLogs | Users, split: str) -> Examination:
        return Examination.of_metrics(self.weights_step, self.measure(rows if isinstance(rows, SlateLogs) else None))

    def _compare(self, rows: SlateLogs | Users, split: str, tries: int) -> Report:
        args, step = self.args, self.weights_step
        kept = (split == "eval" and self.keeper.scores.get(step)) or self._examined(rows, split)
        start = self.keeper.before.get(split) if split == "eval" else None
        before = start.metrics if start and "mean_return_low" in start.metrics else None
        if isinstance(rows, SlateLogs):
            report = report_on_logs(kept.metrics, self._ranker.serving, f"{self._title(split)} logs, step {step}")
        else:
            seed = stream_seed(args.seed, "evaluation")
            baselines = evaluate_baselines(self._eval_env, rows, args.eval_episodes, seed)
            report = report_on_users(kept.metrics, baselines, before, f"{args.eval_episodes} fresh users, step {step}")
        report.figures |= {"before": start.metrics} if start else {}
        if rows is self._logs.deciding and args.serve != "value":
            report.shown.append(
                "These logs also decided what is served. For an unbiased figure, evaluate on later ones."
            )
        report.reasons += [f"It was the best of {tries} on these data, which flatters it."] * (tries > 1)
        return report

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError("A ranker chooses slates and predicts no labels. Call trainer.model.rank(...).")

    # Saving and resuming

    def write_model(self, folder: str | Path, **_: Any) -> None:
        self._settle_serving()
        super().write_model(folder)

    def _saved_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._ranker.tokenizer

    def _save_run_state(self, folder: Path) -> None:
        super()._save_run_state(folder)
        if not self.args.save_only_model:
            state = {"source": self._source.state_dict(), "learner": self._learner.state_dict()}
            write_state(folder / f"slateq_state_{self.args.process_index}.npz", state)

    def _check_resumable(self, checkpoint: Path) -> None:
        logs = self._logs
        if logs.split_as_before(checkpoint, self.args):  # its network has the ids of other rows than ours
            ranker = Ranker.from_pretrained(checkpoint, choice_fn=self._ranker.choice_fn).to(self._ranker.device)
            self.model = self.model_wrapped = self._ranker = ranker
            self.train_dataset, self.eval_dataset = logs.train, logs.reported
            self._source = self._new_source()
            logs.fit_baselines(ranker, self.args)
        checks.check_same_network(self._ranker, checkpoint)
        super()._check_resumable(checkpoint)

    def _load_weights(self, folder: Path) -> None:
        super()._load_weights(folder)
        if self._ranker.text is not None:
            self._ranker.text.forget()

    def _load_run_state(self, folder: Path, same_world_size: bool) -> None:
        path = folder / f"slateq_state_{self.args.process_index if same_world_size else 0}.npz"
        if not path.exists():
            raise UsageError(
                f"{folder} has no {path.name}: it was saved with save_only_model, and cannot be resumed. "
                "Pass Ranker.from_pretrained(folder) as the model of a new run."
            )
        state = read_state(path)
        self._learner.load_state_dict(state["learner"])
        if same_world_size:
            self._source.load_state_dict(state["source"])
        else:
            logger.warning("The number of ranks has changed, so the replay buffer and its priorities start again.")


def _with_log_defaults(args: SlateQConfig, logs: SlateLogs, evaluates: bool) -> SlateQConfig:
    args = resolve_defaults(args, intervals(args.given, False) | log_defaults(args.given, evaluates))
    began = began_with(args.resume_from_checkpoint or not args.overwrite_output_dir, Path(args.output_dir))
    of_the_logs = defaults_of_the_logs(len(logs), len(set(logs.session)))
    args.choose(**{name: began.get(name, value) for name, value in of_the_logs.items() if name in args.chosen})
    return args
