import json
import shlex
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pandas
import pytest
import wandb
from wandb.cli.cli import sync
from wandb.proto.wandb_internal_pb2 import Record

from tests import tiny
from tests.reward_training import helpers as labelled
from trl_ext.callbacks import LearnCallback
from trl_ext.rewards import RougeInstructor
from trl_ext.training.tracking import start_wandb

BLOCK, HEADER = 32768, 7


class CountRows(LearnCallback):
    def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
        result["rows"] = len(batch["advantages"])


def history(path):
    """What an offline run logged. Its file is a LevelDB log of protocol buffers."""
    data, position, message, rows = path.read_bytes(), HEADER, b"", []
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, part = struct.unpack_from("<IHB", data, position)
        message += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if part in (1, 4):  # a whole record, or the last part of one
            items, message = Record.FromString(message).history.item, b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch, tmp_path):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    wandb.teardown()
    yield
    wandb.finish()
    wandb.teardown()


def test_an_offline_run_holds_the_metrics_a_custom_metric_and_the_sentence_table(tmp_path):
    given = tiny.scripted("cat sat. a ran. </s>", "b </s>") | {"eval_dataset": tiny.prompts(2)}
    options = {"report_to": "wandb", "use_kl_in_reward": True, "eval_strategy": "steps", "eval_steps": 2}
    tiny.trained(tmp_path, rewards=RougeInstructor(), given=given, callbacks=[CountRows()], **options)
    wandb.finish()
    (run,) = (tmp_path / "wandb").glob("offline-run-*")
    rows = history(next(run.glob("*.wandb")))
    last = [row for row in rows if "train/reward" in row][-1]
    assert last["train/rewards/RougeInstructor/mean"] == pytest.approx(0.375)
    assert (last["train/custom_metrics/rows"], last["train/completions/mean_length"]) == (8, 3.5)
    for name in ("kl_coef", "entropy", "value_loss", "tokens_per_second"):
        assert last[f"train/{name}"] > 0
    assert last.keys() >= {"train/kl", "train/clip_ratio/region_mean", "train/explained_variance"}
    assert any("eval/reward" in row for row in rows)
    table = json.loads((run / "files" / last["sentence_scores.path"]).read_text())
    scored = [dict(zip(table["columns"], row, strict=True)) for row in table["data"][:2]]
    assert [(row["sentence"], row["score"]) for row in scored] == [
        ("cat sat. ", pytest.approx(2 / 3)),
        ("a ran.", pytest.approx(0.75 - 2 / 3)),
    ]


@pytest.mark.matrix
def test_a_reward_models_run_holds_its_loss_and_calls_no_validation_row_a_test(tmp_path):
    flags = ("--report_to", "wandb", "--max_steps", 4, "--logging_steps", 2, "--save_strategy", "no")
    result = labelled.train(tmp_path, labelled.encoder(tmp_path / "base"), labelled.rows("spans"), *flags)
    rows = history(next(tmp_path.glob("reward/wandb/offline-run-*/*.wandb")))
    assert [row["eval/auc"] for row in rows if "eval/auc" in row][4:] == [result["after"]["auc"]]
    assert sum("train/loss" in row for row in rows) == 2
    assert not [name for row in rows for name in row if name.startswith("test/")]


def test_without_a_login_the_run_goes_offline_says_how_to_sync_and_resumes_under_its_id(tmp_path, monkeypatch, caplog):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    start = wandb.init

    def offline_only(**settings):
        assert settings["mode"] == "offline"
        return start(**settings)

    monkeypatch.setattr(wandb, "init", offline_only)
    folder = tmp_path / "Jo's run"
    tiny.trained(folder, report_to="wandb", save_strategy="steps", max_steps=1)
    first = wandb.run.id
    wandb.finish()
    (earlier,) = folder.glob("wandb/offline-run-*")
    assert folders_to_sync(caplog) == [earlier]
    earlier = earlier.rename(earlier.with_name(f"offline-run-20200101_000000-{first}"))  # the name counts seconds
    tiny.trained(folder, report_to="wandb", resume_from_checkpoint="true")
    assert wandb.run.id == first
    assert folders_to_sync(caplog) == [earlier, Path(wandb.run.dir).parent]


def folders_to_sync(caplog):
    """Those of the last advice, as wandb's own command line reads it."""
    advice = [message for message in caplog.messages if "wandb sync" in message][-1]
    return list(map(Path, sync.make_context("sync", shlex.split(advice.partition("wandb sync")[2])).params["paths"]))


def test_whoever_wandb_counts_as_logged_in_runs_online_and_is_not_prompted(tmp_path, monkeypatch, caplog):
    login, init = Mock(return_value=True), Mock()
    online = SimpleNamespace(settings=SimpleNamespace(mode="online", project=None))
    monkeypatch.setattr("trl_ext.training.tracking.wandb", Mock(run=None, setup=lambda: online, login=login, init=init))
    start_wandb(tiny.arguments(tmp_path, report_to="wandb"), "abc")
    login.assert_called_once_with(prompt=False, verify=False)
    assert (init.call_args.kwargs["mode"], init.call_args.kwargs["resume"]) == (None, "allow")
    assert "offline" not in caplog.text


def test_a_custom_metric_that_is_no_number_is_named(tmp_path):
    class Tensors(LearnCallback):
        def on_learn_on_batch(self, args, state, control, *, model, batch, result, **kwargs):
            result["all"] = batch["advantages"]

    with pytest.raises(ValueError, match=r'result\["all"\]. Give one number'):
        tiny.trained(tmp_path, callbacks=[Tensors()])


def test_trls_table_of_completions_shows_our_advantages(tmp_path):
    options = {"log_completions": True, "num_completions_to_print": 1, "adv_estimator": "rloo", "num_generations": 2}
    tiny.trained(tmp_path, given=tiny.scripted("cat cat </s>", "a </s>"), max_steps=1, **options)
    table = pandas.read_parquet(tmp_path / "completions" / "completions_00001.parquet")
    assert table["advantage"].tolist() == [0.5, -0.5] * 4
