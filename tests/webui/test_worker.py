from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.webui.serving import wait_until
from trl_ext.webui.worker import Worker

REWARDS = """
import os, pathlib, time

def noisy(completions, **_):
    print("this is no answer")
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return [len(text) for text in completions]

def fatal(**_):
    os._exit(1)
"""


@pytest.mark.matrix
def test_a_users_reward_can_print_wait_or_crash_and_the_form_still_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)

    def ask(action, reward):
        draft = {"format_version": 1, "recipe": "ppo", "texts": {"reward_funcs": f"mine.py:{reward}"}}
        return worker.answer({"action": action, "draft": draft, "texts": ["", "", "摘要 five"]})

    with ThreadPoolExecutor() as threads, closing(Worker(True, tmp_path / "runs")) as worker:
        scored = threads.submit(ask, "score", "noisy")
        wait_until(lambda: (tmp_path / "waiting").exists() or scored.done())
        assert ask("review", "noisy")["review"]["errors"] == [] and not scored.done()
        (tmp_path / "go").touch()
        assert "noisy 7" in scored.result()["html"]
        assert 'defines no "absent"' in ask("score", "absent")["failure"]
        assert "ended while it was answering" in ask("score", "fatal")["failure"]
        assert ask("review", "noisy")["review"]["errors"] == []
