"""Rankers and checkpoints that earlier versions stored. A new version adds fixtures, and replaces none."""

import json
import shutil

import pytest
import torch

from tests import processes
from tests.slateq.helpers import assert_same_weights, simulator, text_model, train
from trl_ext.slateq import Ranker
from trl_ext.slateq.model.observations import to_observation

STORED = processes.ROOT / "tests" / "fixtures" / "slateq_format_1"
OF_TEXTS = STORED.with_name("slateq_text_format_1")
OF_LOGS = STORED.with_name("slateq_logs_format_2")
SETTINGS = {"max_steps": 4, "hidden_size": 4, "replay": "prioritized", "replay_size": 32}


def test_a_version_1_ranker_chooses_the_slates_that_it_chose_then():
    slates = Ranker.from_pretrained(STORED).rank(torch.eye(20)[:3], torch.eye(20).expand(3, 20, 20), 3)
    assert slates.tolist() == json.loads((STORED / "slates.json").read_text())


def test_a_version_1_checkpoint_resumes_to_that_ranker(tmp_path):
    checkpoint = shutil.copytree(STORED / "checkpoint-2", tmp_path / "checkpoint-2")
    resumed = train(tmp_path, env=simulator(), resume_from_checkpoint=str(checkpoint), **SETTINGS)
    assert_same_weights(resumed.model, Ranker.from_pretrained(STORED), tolerance=1e-4)


def test_a_version_1_text_ranker_still_reads_the_start_of_a_query_when_saved_again(tmp_path):
    stored = json.loads((OF_TEXTS / "slates.json").read_text())
    Ranker.from_pretrained(OF_TEXTS).save_pretrained(tmp_path)
    for folder in (OF_TEXTS, tmp_path):
        assert (
            Ranker.from_pretrained(folder).rank(stored["queries"], stored["candidates"], 4).tolist() == stored["slates"]
        )


def test_a_version_1_run_on_logs_goes_on_with_all_its_sessions(tmp_path):
    def row(n):
        pets = [("a", "about cats"), ("b", "about dogs")][:: 1 if n % 3 else -1]
        shown = {"slate": [name for name, _ in pets], "item_texts": [text for _, text in pets]}
        return shown | {"session_id": n // 2, "query": ["cats", "dogs"][n % 2], "clicks": [n % 5 < 2, n % 5 == 2]}

    checkpoint = shutil.copytree(OF_TEXTS / "checkpoint-2", tmp_path / "checkpoint-2")
    settings = {
        "max_text_length": 3,
        "learning_rate": 0.05,
        "hidden_size": 4,
        "resume_from_checkpoint": str(checkpoint),
    }
    resumed = train(tmp_path, train_dataset=list(map(row, range(200))), **settings, **text_model())
    assert_same_weights(resumed.model, Ranker.from_pretrained(OF_TEXTS), tolerance=1e-4)
    assert resumed.model.serving.by == "value"


def test_a_version_2_ranker_scores_rows_of_unequal_length_as_it_did(tmp_path):
    stored = json.loads((OF_LOGS / "slates.json").read_text())
    Ranker.from_pretrained(OF_LOGS).save_pretrained(tmp_path)
    for ranker in map(Ranker.from_pretrained, (OF_LOGS, tmp_path)):
        assert ranker.rank(stored["users"], stored["candidates"], 3).tolist() == stored["slates"]
        seen = to_observation({"user_id": stored["users"], "item_ids": stored["candidates"]})
        for name, scores in {"heads": ranker.score(seen), "served": ranker.served_scores(seen)}.items():
            assert scores.log_weights[scores.mask].tolist() == pytest.approx(stored[name], abs=1e-5)


def test_a_version_2_run_on_logs_goes_on_with_the_sessions_that_it_held_out(tmp_path):
    def row(n):
        shown = [(n + 2 * place) % 7 for place in range(3 + n % 3)]
        return {"session_id": n // 2, "user_id": n % 5, "slate": shown, "clicked": [max(shown)][: n % 4]}

    checkpoint = shutil.copytree(OF_LOGS / "checkpoint-2", tmp_path / "checkpoint-2")
    settings = {"learning_rate": 0.05, "hidden_size": 4, "resume_from_checkpoint": str(checkpoint)}
    resumed = train(tmp_path, train_dataset=list(map(row, range(200))), **settings)
    assert_same_weights(resumed.model, Ranker.from_pretrained(OF_LOGS), tolerance=1e-4)
