"""SlateQ (Ie et al. 2019) on Trainer's loop, from an environment or from logs."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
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
from trl_ext.options.fields import overridden
from trl_ext.runs.checkpoints import began_with
from trl_ext.runs.resuming import resolve_defaults
from trl_ext.slateq import checks
from trl_ext.slateq.config import SlateQConfig
from trl_ext.slateq.defaults import defaults_of_the_logs, log_defaults, simulator_defaults
from trl_ext.slateq.envs.environments import Environment, Users
from trl_ext.slateq.envs.simulator import InterestEvolution
from trl_ext.slateq.evaluation.baselines import fit_baselines
from trl_ext.slateq.evaluation.measures import evaluate_baselines, evaluate_on_logs, evaluate_policy
from trl_ext.slateq.evaluation.reports import report_on_logs, report_on_users
from trl_ext.slateq.evaluation.scored_logs import BY_CHOICE, ScoredLogs
from trl_ext.slateq.evaluation.selection import select_serving
from trl_ext.slateq.learning.learner import Learner
from trl_ext.slateq.learning.sources import LogSource, OnlineSource, Source, best_slates, stream_seed
from trl_ext.slateq.learning.state_file import read_state, write_state
from trl_ext.slateq.logs.cells import Table
from trl_ext.slateq.logs.reading import as_logs
from trl_ext.slateq.logs.slate_logs import HELD_OUT_SHARE, SlateLogs
from trl_ext.slateq.model.building import build_ranker, sample_logs, sample_users
from trl_ext.slateq.model.choice import ChoiceFunction
from trl_ext.slateq.model.history import History
from trl_ext.slateq.model.ranker import Ranker
from trl_ext.slateq.model.serving import Serving
from trl_ext.training.judged import JudgedTrainer

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 20_000  # slates


class SlateQTrainer(JudgedTrainer):
    """Trains a `Ranker` with SlateQ, in an environment or on click logs.

    The method is from Ie et al. (2019), "Reinforcement Learning for Slate-based Recommender Systems: A Tractable
    Decomposition and Practical Methodology", arXiv 1905.12767. docs/slateq.md describes environments and the schema of
    logs.

    Args:
        model: None for a network on features and ids; a text model or a cross-encoder, its id or its folder; or a
            `Ranker` to train further.
        args: The options.
        env: A Gymnasium vector environment, a single one, or a function that makes single ones. Pass either this or
            `train_dataset`.
        eval_env: The same, for evaluation. That resets its users, so it must be another object than `env`. If None, a
            function in `env` serves for both.
        train_dataset: Logs, as a path, a `datasets.Dataset` or the result of `read_logs`.
        eval_dataset: Held-out logs, in the same forms. They decide what the ranker serves. If None, the latest
            fifth of `train_dataset` is held out, unless it is very small: half to decide, and the later half to report.
        choice_fn: A known choice model, in place of a learned one. It gets an observation, and returns the scores of
            the candidates `(batch, candidates)` and of no click `(batch,)`.
        processing_class: The text model's tokenizer. If None, it is loaded from the model's id or folder.
        peft_config: A LoRA adapter to train on the text model.
        callbacks: As for `transformers.Trainer`. A `LearnCallback` also sees each batch.
        optimizers: An optimizer and a learning rate scheduler, as for `transformers.Trainer`.
    """

    method = "SlateQ"
    watched = ("episode_return", "td_error", "choice_loss", "eval_mean_return", "eval_log_likelihood", "eval_ndcg")
    plotted = ("q_values", "q_no_click", "click_rate")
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
            args = resolve_defaults(
                args, intervals(args.given, False) | simulator_defaults(args.given, bool(env.time_limit))
            )
        checks.check_arguments(args, model, env, eval_env, train_dataset, choice_fn, processing_class, peft_config)
        columns = model.config.log_columns if isinstance(model, Ranker) else {}
        logs = None if train_dataset is None else as_logs(train_dataset, columns)
        columns = columns if logs is None else logs.columns
        eval_logs = None if eval_dataset is None else as_logs(eval_dataset, columns)
        history, time_scales = _history_of(logs, model)
        if logs is not None and time_scales:
            logs = logs.with_history(history, time_scales)
        self._unsplit_logs, self._deciding_logs = None, eval_logs
        if logs is not None and eval_logs is None and checks.holds_sessions_out(args, logs):
            self._unsplit_logs, (logs, self._deciding_logs, eval_logs) = logs, _hold_out(logs)
        if logs is not None and time_scales:
            history = history.needed_from(logs.latest().observation["time"].min(), time_scales)
            if self._unsplit_logs is None and eval_logs is not None:
                history = history.merged(eval_logs.history())
        if logs is not None:
            args = resolve_defaults(
                args, intervals(args.given, False) | log_defaults(args.given, eval_logs is not None)
            )
            began = began_with(args.resume_from_checkpoint or not args.overwrite_output_dir, Path(args.output_dir))
            of_the_logs = defaults_of_the_logs(len(logs), len(set(logs.session)))
            args.choose(**{name: began.get(name, value) for name, value in of_the_logs.items() if name in args.chosen})
        self._eval_env = eval_env = env if eval_env is None and callable(env) else eval_env
        self.main_metric = "ndcg" if eval_env is None else "mean_return"
        self._users = None if env is None else Users(env, args.num_envs)
        self._eval_users = None if eval_env is None else Users(eval_env, args.num_envs)
        if logs is not None:
            if args.serve == "value":
                checks.warn_of_equal_slates(logs)
            sample = sample_logs(logs, args, time_scales)
        else:
            assert self._users is not None
            sample = sample_users(self._users, args)
        is_new = not isinstance(model, Ranker)
        if not isinstance(model, Ranker):
            model = build_ranker(model, processing_class, peft_config, choice_fn, sample, args)
        model.history, model.config.log_columns = history, columns
        checks.check_data(args, model, sample.observation, (logs, eval_logs), (self._users, self._eval_users))
        self._ranker: Ranker = model
        self._eval_logs = eval_logs
        super().__init__(
            model,
            args,
            train_dataset=logs,
            eval_dataset=self._eval_users if eval_logs is None else eval_logs,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        checks.check_launch(self.accelerator)
        self._fit_baselines()
        self._untrained_similarity: Tensor | None = None
        self._settled_step = 0
        if is_new and logs is not None:
            self._start_from_baselines()
        if args.metric_for_best_model is not None:
            args.check_best_metric(self.measure())
        self._source = self._new_source()

    def _new_source(self) -> Source:
        return LogSource(self.args, self.train_dataset) if self._users is None else OnlineSource(self.args, self._users)

    def _scored(self, logs: SlateLogs) -> ScoredLogs:
        # A ranker that was trained here has baselines of all sessions, which have seen those that were held out.
        is_held_out = logs is self._eval_logs or logs is self._deciding_logs
        ranker, history = self._ranker, self._ranker.history
        baselines = self._baselines if is_held_out and ranker.baselines is self._final_baselines else ranker.baselines
        if not is_held_out and logs is not self.train_dataset and ranker.config.time_scales:
            history = history.merged(logs.history())
        with overridden(ranker, history=history):
            return ScoredLogs(ranker, logs, baselines, self.args.per_device_eval_batch_size)

    def _fit_baselines(self) -> None:
        """Once held-out sessions have chosen a baseline, it is served as fitted on them too."""
        fit = partial(fit_baselines, self._ranker, batch_size=self.args.per_device_eval_batch_size)
        self._baselines = None if self.train_dataset is None else fit(self.train_dataset)
        self._final_baselines = self._baselines if self._unsplit_logs is None else fit(self._unsplit_logs)

    # What is served

    def _start_from_baselines(self) -> None:
        ranker = self._ranker
        assert self._baselines is not None
        if self.args.serve != "value":
            ranker.config.serving = asdict(BY_CHOICE)
        if ranker.config.compares_texts and ranker.choice_head is not None:
            start = self._baselines.models["untrained"]
            ranker.choice_head.start_from_similarity(start.slopes[0], start.intercept)
        if ranker.trains_backbone and self._eval_logs is not None:
            self._untrained_similarity = self._scored(self._eval_logs).heads.similarity

    def _settle_serving(self) -> None:
        """Choose what the present weights serve. Ranks have the same weights and logs, so each chooses alone."""
        args, ranker = self.args, self._ranker
        if self._baselines is None or self._settled_step == self.weights_step:
            return
        ranker.baselines, self._settled_step = self._final_baselines, self.weights_step
        ranker.config.lookahead = {"discount": args.discount, "n_step": args.n_step, "target": args.target}
        serving = Serving(reasons=["Both heads are served as they are, since serve=value."])
        if args.serve != "value":
            is_held_out = self._eval_logs is not None
            scored = self._scored(self._deciding_logs or self.train_dataset)
            serving = select_serving(scored, is_held_out, tries_value=args.serve == "auto")
        ranker.config.serving = asdict(serving)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, and from logs choose what to serve. The arguments are those of `transformers.Trainer.train`."""
        self._settled_step = -1 if self.state.global_step else 0
        if self._baselines is None:  # in an environment, the heads are put to the test as they learn
            self._ranker.config.serving, self._ranker.config.lookahead, self._ranker.baselines = {}, None, None
        output = super().train(*args, **kwargs)
        self._settle_serving()
        if self._baselines is not None and self._eval_logs is None and self.args.serve != "value":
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
        source.advance(self._ranker, progress, self._means.add)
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
        logs = self._eval_logs if eval_dataset is None else self._checked(eval_dataset, "eval")
        if logs is None and users is None:
            raise UsageError("There is nothing to evaluate on. Pass eval_dataset or eval_env to SlateQTrainer.")
        metrics: dict[str, float] = {}
        self._settle_serving()
        if self.accelerator.is_main_process:  # so each row counts once
            with torch.random.fork_rng(devices=[]):  # a user's environment may draw from torch
                if logs is not None:
                    of_own = self._baselines, self._untrained_similarity
                    rivals = of_own if logs is self._eval_logs else (self._final_baselines, None)
                    metrics |= evaluate_on_logs(self._scored(logs), *rivals)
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
            baselines = evaluate_baselines(
                self._eval_env, rows, args.eval_episodes, stream_seed(args.seed, "evaluation")
            )
            report = report_on_users(kept.metrics, baselines, before, f"{args.eval_episodes} fresh users, step {step}")
        report.figures |= {"before": start.metrics} if start else {}
        if rows is self._deciding_logs and args.serve != "value":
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
        logs, path = self._unsplit_logs, checkpoint / "slateq_state_0.npz"
        if logs is not None and path.exists():
            rows = read_state(path)["source"]["layout"]["rows"]
            if rows == len(logs):
                self._go_on_with(checkpoint, logs, None)
            elif rows != len(self.train_dataset) and rows == len((parts := _split_at_random(logs))[0]):
                self._go_on_with(checkpoint, *parts)
        checks.check_same_network(self._ranker, checkpoint)
        super()._check_resumable(checkpoint)

    def _go_on_with(self, checkpoint: Path, logs: SlateLogs, held_out: SlateLogs | None) -> None:
        """Release 0.1.0 held no session out, and 0.2.0 a random tenth. The network has the ids of the rest."""
        ranker = Ranker.from_pretrained(checkpoint, choice_fn=self._ranker.choice_fn).to(self._ranker.device)
        self.model = self.model_wrapped = self._ranker = ranker
        self.train_dataset = logs
        if held_out is None:
            logger.warning("%s was trained on all sessions, so it goes on with all, and serves by value.", checkpoint)
            self.args.serve, self._unsplit_logs = "value", None
        else:
            logger.warning("%s held sessions out at random, and goes on so, which flatters its report.", checkpoint)
            self.eval_dataset = self._eval_logs = self._deciding_logs = held_out
            self._untrained_similarity = None
        self._source = self._new_source()
        self._fit_baselines()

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


def _history_of(logs: SlateLogs | None, model: object) -> tuple[History, list[float]]:
    """With the lengths of its windows, of which a ranker that keeps no history has none."""
    if isinstance(model, Ranker):
        scales = model.config.time_scales
        return model.history.merged(logs.history()) if logs and scales else model.history, scales
    history = logs.history() if logs and "time" in logs.observation else None
    if not (history and (scales := history.time_scales())):
        return History.empty(), []
    history.refuse_stray_times(scales[:1])  # the longer ones follow the log's span, stray rows and all
    return history, scales


def _hold_out(logs: SlateLogs) -> tuple[SlateLogs, SlateLogs, SlateLogs]:
    """Logs to train on, later ones to decide what is served, and the latest to report on."""
    earlier, later = logs.split(min(2 * HELD_OUT_SHARE, _MOST_HELD_OUT / len(logs)))
    order = "time" if "time" in logs.observation else 'the order of the file, since it has no "time"'
    logger.info("No held-out logs were given, so the last %d slates are held out, by %s.", len(later), order)
    return earlier, *later.split(0.5)


def _split_at_random(logs: SlateLogs) -> tuple[SlateLogs, SlateLogs]:
    sessions = np.random.default_rng(0).permutation(np.unique(logs.session))
    is_held_out = np.isin(logs.session, sessions[: round(HELD_OUT_SHARE * len(sessions))])
    return logs.keep(np.flatnonzero(~is_held_out)), logs.keep(np.flatnonzero(is_held_out))
