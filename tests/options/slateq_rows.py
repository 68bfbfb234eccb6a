"""A row for each option that `SlateQConfig` defines or refuses."""

import numpy as np
import torch
from transformers import TrainerCallback

from tests import tiny
from tests.options.table import CoveredBy, Effect, Fresh, Refused, Run, close
from tests.slateq import helpers
from trl_ext.options.rules import unsupported_options
from trl_ext.slateq.config import SlateQConfig


class _Start(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.weights = tiny.weights(model)


class SlateRun(Run):
    def train(self, settings):
        batches, self._start = helpers.Batches(), _Start()
        text_model = helpers.text_model() if settings.pop("with_text", False) else {}
        settings = {"max_steps": 1, "logging_steps": 1, "lr_scheduler_type": "constant"} | text_model | settings
        trainer = helpers.train(self.folder, callbacks=[batches, self._start], **settings)
        self.first, self.last = batches.seen[0], batches.seen[-1]
        return trainer

    def moved(self, part=""):
        now = tiny.weights(self.model)
        return torch.cat([(now[n] - then).flatten() for n, then in self._start.weights.items() if part in n]).norm()

    def size(self, part):
        return torch.cat([each.flatten() for name, each in tiny.weights(self.model).items() if part in name]).norm()

    @property
    def future(self):
        """What the last targets add to their rewards."""
        return self.last["target"] - self.last["reward"]

    @property
    def importances(self):
        return self.last["importance"] / self.last["importance"][0]

    @property
    def interval(self):
        return self.logged("eval_mean_return_high")[0] - self.logged("eval_mean_return_low")[0]

    def embedding(self, text):
        return self.model.text(np.array([text]), True).embeddings

    def encodings_of(self, *texts):
        """How many of these are encoded now. The first is one of the training data."""
        calls = []
        with self.model.text.model.register_forward_hook(lambda *_: calls.append(1)):
            for text in texts:
                self.model.text(np.array([text]), True)
        return len(calls)

    @property
    def best_share(self):
        """Of the slates that a crowd of new users saw after the random ones, the share of the commonest."""
        return np.unique(self.trainer._source.steps.slate[512:768], axis=0, return_counts=True)[1].max() / 256


def differs(name):
    """In the last log, and not in the first, before which nothing was learned."""
    return lambda run: run.logged(name)[0] == run.base.logged(name)[0] and run.logged(name) != run.base.logged(name)


def lower(name):
    return lambda run: run.logged(name)[-1] < run.base.logged(name)[-1]


def bait_for_users(_):
    return [row | {"user_id": f"user {row['session_id'] % 4}"} for row in helpers.bait_logs()]


LOGS = {"train_dataset": Fresh(bait_for_users), "optim": "sgd", "learning_rate": 0.01, "weight_decay": 0.0}
LOGS |= {"max_grad_norm": 0.0}
TWO_STEPS = LOGS | {"max_steps": 2}
BY_PRIORITY = TWO_STEPS | {"replay": "prioritized"}
TEXT = LOGS | {"train_dataset": Fresh(lambda _: helpers.pet_logs()), "with_text": True}
TUNED = TEXT | {"max_steps": 2, "freeze_backbone": False, "backbone_learning_rate": 0.1}
ONLINE = {"env": Fresh(lambda _: helpers.simulator(time_limit=3))}
LEARNED = ONLINE | {"max_steps": 8, "learning_rate": 0.05}
CROWD = {"env": Fresh(lambda _: helpers.simulator(num_envs=256)), "replay_size": 2048}
SOFTMAX = LEARNED | {"exploration": "softmax"}
KIOSKS = {"env": helpers.kiosk, "num_envs": 2}

ROWS = {
    "learning_rate": Effect(LOGS, 0.03, lambda run: close(run.moved(), 3 * run.base.moved())),
    "weight_decay": Effect(LOGS, 10.0, lambda run: run.size("choice_head") < 0.95 * run.base.size("choice_head")),
    "q_weight_decay": Effect(
        LOGS,
        10.0,
        lambda run: run.size("q_head") < run.base.size("q_head") and run.size("choice") == run.base.size("choice"),
    ),
    "max_grad_norm": Effect(LOGS, 0.1, lambda run: close(run.moved(), 0.01 * 0.1)),
    "per_device_train_batch_size": Effect(LOGS, 5, lambda run: len(run.first["reward"]) == 5),
    "per_device_eval_batch_size": CoveredBy("options/test_effects.py", "test_logged_slates_are_scored_in_batches"),
    "logging_steps": Effect(TWO_STEPS, 2, lambda run: len(run.logged("loss")) == 1),
    "bf16": Effect(TUNED, True, lambda run: 0 < abs(run.moved() - run.base.moved()) < 0.01),
    "target": Effect(TWO_STEPS, "myopic", lambda run: not run.future.any()),
    "gamma": Effect(TWO_STEPS, 0.95, lambda run: close(run.future.sum() / run.base.future.sum(), 0.95 / 0.99, 1e-3)),
    "n_step": Effect(LOGS, 2, lambda run: close(run.future.max(), 0.99 * 2)),
    "double_q": Effect(LEARNED, False, differs("next_slate_value")),
    "target_update_steps": Effect(TWO_STEPS, 2, lambda run: not run.future.any()),
    "target_tau": Effect(TWO_STEPS, 1.0, lambda run: run.future.sum() > 4 * run.base.future.sum()),
    # Rewards are 1 and 2, in units of 1, and q-values start at 0.
    "reward_scale": Effect(
        LOGS, 1.0, lambda run: close(run.logged("td_loss"), [run.first["reward"].square().mean() / 2])
    ),
    "td_loss": Effect(
        LOGS | {"reward_scale": 1.0},
        "huber",
        lambda run: close(run.logged("td_loss"), [run.first["reward"].mean() - 0.5]),
    ),
    "huber_delta": Effect(
        LOGS | {"reward_scale": 1.0, "td_loss": "huber"},
        0.5,
        lambda run: close(run.logged("td_loss"), [0.5 * (run.first["reward"].mean() - 0.25)]),
    ),
    "null_value": Effect(LEARNED, "zero", lambda run: not run.last["null_q"].any()),
    "slate_size": Effect(TWO_STEPS, 2, differs("next_slate_value")),
    "slate_optimizer": Effect(LEARNED, "top_k", differs("next_slate_value")),
    "choice_model": Effect(LOGS, "proportional", lambda run: close(run.logged("scores"), [np.log(np.log(2))])),
    "choice_loss_coef": Effect(
        ONLINE,
        3.0,
        lambda run: close(run.logged("loss")[0] - run.base.logged("loss")[0], 2 * run.logged("choice_loss")[0]),
    ),
    "position_bias": Effect(ONLINE, False, lambda run: run.model.position_bias is None),
    "hidden_size": Effect(LOGS, 5, lambda run: run.model.q_head.pair_term.in_features == 5),
    "head_layers": Effect(LOGS, 2, lambda run: run.model.num_parameters() == run.base.model.num_parameters() + 3 * 72),
    "use_ids": Effect(LOGS, "always", lambda run: "user_id" in run.model.vocabularies),
    "serve": Effect(LOGS, "value", lambda run: run.model.serving.reasons[0].endswith("serve=value.")),
    "min_id_count": Effect(LOGS, 40, lambda run: list(run.model.vocabularies["item_ids"]) == ["keeper"]),
    "id_penalty": Effect(TWO_STEPS, 0.0, lower("loss")),
    "support_threshold": CoveredBy("slateq/test_learning.py", "test_an_item_that_was_never_shown_is_not_chased"),
    "freeze_backbone": Effect(TEXT | {"max_steps": 2}, False, lambda run: run.moved("text.model") > 0),
    "backbone_learning_rate": Effect(
        TUNED, 0.3, lambda run: close(run.moved("text.model") / run.base.moved("text.model"), 3, 0.1)
    ),
    "pooling": Effect(TEXT, "first", lambda run: close(run.embedding("about cats"), run.embedding("about dogs"), 0.02)),
    "max_text_length": Effect(TEXT, 1, lambda run: close(run.embedding("about cats"), run.embedding("about"))),
    "text_cache_size": Effect(
        TEXT, 2, lambda run: run.encodings_of("about cats", "on cats", "on dogs", "about cats") == 3
    ),
    "replay": Effect(TWO_STEPS, "prioritized", lambda run: run.last["importance"].std() > 0),
    "priority_alpha": Effect(BY_PRIORITY, 0.0, lambda run: run.last["importance"].std() == 0),
    # The second step's weights, each over the first row's. Halfway through a run, 0.4 has risen to 0.7.
    "priority_beta": Effect(BY_PRIORITY, 1.0, lambda run: close(run.importances**0.7, run.base.importances)),
    "num_envs": Effect(KIOSKS | {"max_steps": 3}, 4, lambda run: np.diff(run.logged("slates_shown")).max() == 4),
    "learning_starts": Effect(CROWD, 1000, lambda run: run.logged("slates_shown") == [1024 + 256]),
    "env_steps_per_update": Effect(CROWD, 2, lambda run: run.logged("slates_shown") == [512 + 2 * 256]),
    # Two for each user, the least; and all sessions end at once, which leaves nothing to learn from for a step.
    "replay_size": Effect(LEARNED, 16, lambda run: len(run.last["target"].unique()) <= 8),
    "exploration": Effect(LEARNED, "softmax", lambda run: not run.logged("epsilon") and not run.learned_as(run.base)),
    "exploration_temperature": Effect(SOFTMAX, 1e-3, differs("reward")),
    "epsilon_start": Effect(CROWD, 0.0, lambda run: run.best_share == 1),
    "epsilon_end": Effect(LEARNED, 0.5, lambda run: run.logged("epsilon")[-1] == 0.5),
    "exploration_fraction": Effect(LEARNED, 1.0, lambda run: close(run.logged("epsilon")[4], 0.55)),
    "eval_episodes": Effect(
        ONLINE | {"eval_env": ONLINE["env"], "eval_strategy": "steps", "eval_episodes": 8},
        128,
        lambda run: run.interval < run.base.interval / 2,
    ),
    "keep_model": CoveredBy("slateq/test_trainer.py", "test_python_reports_on_the_last_ranker_or_if_asked_on_the_best"),
}
ROWS |= {
    name: Refused(name not in ("dataloader_in_order", "eval_do_concat_batches"))
    for name in unsupported_options(SlateQConfig)
}
