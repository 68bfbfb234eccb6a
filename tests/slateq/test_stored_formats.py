"""A ranker and a checkpoint that version 1 stored. A new version adds fixtures, and replaces none."""

import json
import shutil

import torch

from tests import processes
from tests.slateq.helpers import assert_same_weights, simulator, train
from trl_ext.slateq import Ranker

STORED = processes.ROOT / "tests" / "fixtures" / "slateq_format_1"
SETTINGS = {"max_steps": 4, "hidden_size": 4, "replay": "prioritized", "replay_size": 32}


def test_a_version_1_ranker_chooses_the_slates_that_it_chose_then():
    slates = Ranker.from_pretrained(STORED).rank(torch.eye(20)[:3], torch.eye(20).expand(3, 20, 20), 3)
    assert slates.tolist() == json.loads((STORED / "slates.json").read_text())


def test_a_version_1_checkpoint_resumes_to_that_ranker(tmp_path):
    checkpoint = shutil.copytree(STORED / "checkpoint-2", tmp_path / "checkpoint-2")
    resumed = train(tmp_path, env=simulator(), resume_from_checkpoint=str(checkpoint), **SETTINGS)
    assert_same_weights(resumed.model, Ranker.from_pretrained(STORED), tolerance=1e-4)
