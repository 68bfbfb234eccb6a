"""Every option has a row in a table, which shows its effect on a real run or that it is refused."""

import multiprocessing
from dataclasses import fields
from inspect import get_annotations
from pathlib import Path

import pytest
from transformers import TrainingArguments

from tests import tiny
from tests.options import ppo_rows, ppo_runs, slateq_rows
from tests.options.table import CoveredBy, Effect, Refused
from tests.slateq import helpers
from trl_ext import PPOConfig, SlateQConfig
from trl_ext.errors import UsageError
from trl_ext.options.run import RunOptions

TABLES = {PPOConfig: (ppo_rows.ROWS, ppo_runs.PPORun), SlateQConfig: (slateq_rows.ROWS, slateq_rows.SlateRun)}


def rows_of(kind):
    return [(config, name) for config, (rows, _) in TABLES.items() for name in rows if isinstance(rows[name], kind)]


@pytest.mark.parametrize("config", TABLES)
def test_every_option_has_a_row(config):
    names, rows = {spec.name for spec in fields(config)}, TABLES[config][0]
    ours = {name for base in config.__mro__ if base.__module__.startswith("trl_ext") for name in get_annotations(base)}
    needed = names - {spec.name for spec in fields(TrainingArguments)} | names & ours
    if config is SlateQConfig:
        needed -= get_annotations(RunOptions).keys() - get_annotations(SlateQConfig).keys()  # in PPO's table
    assert needed - rows.keys() == set()
    assert rows.keys() - names == set()


@pytest.mark.slow
@pytest.mark.parametrize(("config", "name"), rows_of(Effect), ids=lambda each: getattr(each, "__name__", each))
def test_an_option_has_its_effect(runs, config, name):
    rows, kind = TABLES[config]
    row = rows[name]
    base, changed = runs.of(kind, row.setup), runs.of(kind, row.setup | {name: row.value})
    base.base = changed.base = base
    assert row.holds(changed)
    assert not row.holds(base)
    assert name not in changed.idle


def test_a_refused_option_is_named():
    for config, name in rows_of(Refused):
        with pytest.raises(UsageError, match=f"^{name} is not supported"):
            config(**{name: TABLES[config][0][name].value})


def test_the_tests_that_rows_point_to_exist():
    for config, name in rows_of(CoveredBy):
        row = TABLES[config][0][name]
        source = (Path(__file__).parents[1] / row.file).read_text()
        assert f"def {row.test}(" in source and name in source


@pytest.mark.matrix
@pytest.mark.parametrize("workers", [1, 3])
def test_reward_workers_is_the_number_of_processes(tmp_path, workers):
    def count(completions, **_):
        return [len(set(multiprocessing.active_children()) - before)] * len(completions)

    before = set(multiprocessing.active_children())
    options = {"reward_manager": "prime", "reward_workers": workers, "max_steps": 1}
    run = tiny.trained(tmp_path, rewards=[ppo_runs.process_id, count], **options)
    assert tiny.logged(run, "rewards/count/mean") == [workers]


def test_logged_slates_are_scored_in_batches(tmp_path):
    logs, sizes = helpers.bait_logs(4), []
    trainer = helpers.make_trainer(tmp_path, train_dataset=logs, eval_dataset=logs, per_device_eval_batch_size=3)
    trainer.model.q_head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output[0])))
    trainer.measure()
    assert sizes == [3, 3, 1]
