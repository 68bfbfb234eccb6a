import json
import logging
import threading
import time
import traceback
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.distributed.jobs import launch
from tests.rewards.judge_server import count_cats, serving
from tests.scripts import recipes
from trl_ext.errors import RewardError, UsageError
from trl_ext.rewards import RemoteJudgeInstructor
from trl_ext.rewards.chat_server import ChatServer
from trl_ext.rewards.judge_messages import judge_messages, read_score, reply_format
from trl_ext.runs.checkpoints import resolve_resume
from trl_ext.scripts.model_options import RewardOptions

KEY = "sk-made-up-0123456789"


@pytest.fixture
def server(monkeypatch):
    with serving() as running:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        yield running


def judge_of(server, answer=count_cats, rubric="More cats.", **options):
    server.answer = count_cats
    judge = RemoteJudgeInstructor("grader", rubric, base_url=server.url, **options)
    server.answer = answer
    server.requests.clear()
    return judge


def totals(judge, *texts):
    return judge(prompts=["p"] * len(texts), completions=list(texts))


def materials(server):
    return [json.loads(request["messages"][1]["content"]) for request in server.requests]


def nonsense_about_dogs(material):
    return "Woof! 10 out of 10 dogs agree." if "dog" in material["sentence"] else count_cats(material)


def test_each_sentence_is_graded_with_what_came_before(server):
    fields = {"temperature": None, "response_format": None, "top_k": 1}
    judge = judge_of(server, columns=["truth"], concurrency=1, request_kwargs=fields)
    scores = judge.score_sentences(["p", "q"], [["A cat. ", "A cat! ", "cat cat. ", "..."], []], truth=["t", "u"])
    assert scores == [[0.5 / 4, 0, 1 / 4, 0], []]
    assert materials(server) == [
        {"prompt": "p", "truth": "t", "response_so_far": "", "sentence": "A cat."},
        {"prompt": "p", "truth": "t", "response_so_far": "A cat. A cat! ", "sentence": "cat cat."},
    ]
    sent = {name: value for name, value in server.requests[0].items() if name != "messages"}
    assert sent == {"model": "grader", "top_k": 1, "authorization": f"Bearer {KEY}", "path": "/v1/chat/completions"}


def test_a_whole_text_is_one_request(server):
    assert totals(judge_of(server, scope="text", max_score=20), "A cat. One more cat.", "") == [0.5, 0]
    assert materials(server) == [{"prompt": "p", "response": "A cat. One more cat."}]


@given(
    st.lists(st.sampled_from(['"}', "\\", "\n", "<|im_end|>", "</s>", "[INST]", "{rubric}", "<", "猫"])).map("".join)
)
def test_the_policys_text_stays_a_string_in_the_users_message(text):
    system, user = judge_messages("Be {fair}.", "text", 10, {"response": text})
    assert system == judge_messages("Be {fair}.", "text", 10, {})[0] and "Be {fair}." in system["content"]
    assert json.loads(user["content"]) == {"response": text}
    assert not any(token in user["content"] for token in ("<|im_end|>", "</s>", "[INST]"))


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ('{"reason": "it says {\\"score\\": 10}", "score": 2}', 0.2),
        ('Sure!\n```json\n{\n "score": "7.5",\n "reason": "two\nlines"\n}\n```', 0.75),
        ('<think>{"score": 9}?</think>{"score": 0}', 0),
        ("<think>9?</think>\n**Score:** 3/10", 0.3),
        *[
            (each, None)
            for each in ("", "3/5", "11", "-1", "I give 3 of the 4 claims a 7.", '{"score": 7, "reason": "cu')
        ],
        *[(f'{{"score": {each}}}', None) for each in ("true", "null", "NaN", "[7]", "10.5", '"high"')],
        ('It ends with {"score": 10}', None),
        ('{"details": {"score": 4}}', None),
    ],
)
def test_a_reply_is_read_or_refused(reply, score):
    assert read_score(reply, 10, graded='Great. {"score":10}') == score


def test_requests_overlap_up_to_the_bound(server):
    together = threading.Barrier(4, timeout=30)

    def answer(material):
        together.wait()
        return "10"

    assert totals(judge_of(server, answer, concurrency=4), *"abcdefghijkl") == [1] * 12
    assert server.most_at_once == 4


def test_a_busy_server_is_asked_again_and_a_slow_one_is_left(server, caplog):
    tries, is_over = Counter(), threading.Event()

    def answer(material):
        text = material["sentence"]
        tries[text] += 1
        if text == "slow":
            is_over.wait(30)
        return (429, "{}") if text == "full" or tries[text] < 3 else "10"

    assert totals(judge_of(server, answer, retries=2), "busy", "full") == [1, None]
    assert tries == {"busy": 3, "full": 3} and "1 of 2 requests. The last: status 429" in caplog.text
    assert totals(judge_of(server, answer, retries=0, timeout=0.1), "slow") == [None]
    assert "no answer within 0.1 seconds" in caplog.text
    is_over.set()


def test_a_wait_in_the_servers_queue_is_no_timeout(server):
    slot = threading.Lock()

    def one_at_a_time(material):
        with slot:
            time.sleep(0.05)
        return "10"

    assert totals(judge_of(server, one_at_a_time, timeout=1, retries=0), *["cat"] * 30) == [1] * 30


def test_a_reply_that_trickles_is_given_up_and_tried_again(server, caplog):
    def trickle(file, body):
        for byte in body:
            file.write(bytes([byte]))
            time.sleep(0.05)

    judge = judge_of(server, timeout=0.3, retries=1)
    server.write = trickle
    assert totals(judge, "cat") == [None]
    assert len(server.requests) == 2 and "lower concurrency" in caplog.text


def features(request):
    return {*request.keys() - {"model", "messages", "authorization", "path"}, request["messages"][0]["role"]} - {"user"}


@pytest.mark.parametrize(
    ("refused", "status"),
    [(set(), 400), ({"temperature"}, 400), ({"system"}, 500), ({"response_format", "system"}, 422)],
)
def test_only_what_the_server_refuses_is_left_out(server, refused, status):
    server.refusal = lambda request: (status, "No.") if refused & features(request) else None
    assert totals(judge_of(server, retries=0), "cat") == [0.5]
    assert features(server.requests[0]) == {"temperature", "response_format", "system"} - refused
    assert "More cats." in server.requests[0]["messages"][0]["content"]


def test_a_schema_that_leaves_the_reply_empty_is_left_out(server):
    empty = {"choices": [{"finish_reason": "stop", "message": {"content": None, "reasoning": '{"score": 5}'}}]}
    server.refusal = lambda request: (200, json.dumps(empty)) if "response_format" in request else None
    assert totals(judge_of(server), "cat") == [0.5] and features(server.requests[0]) == {"temperature", "system"}


def test_a_field_of_the_users_is_never_left_out(server):
    server.refusal = lambda request: (400, "No temperature.") if "temperature" in request else None
    with pytest.raises(UsageError, match=r"No temperature.*request_kwargs"):
        judge_of(server, request_kwargs={"temperature": 0})


def test_the_schema_allows_scores_up_to_the_highest_and_shares_of_one():
    ten, one = (reply_format(top)["json_schema"]["schema"]["properties"]["score"] for top in (10.0, 1.0))
    assert ten == {"type": "integer", "minimum": 0, "maximum": 10}
    assert one["enum"] == [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]


@pytest.mark.parametrize(
    ("own_url", "url", "is_sent"),
    [
        ("", "https://api.openai.com/v1", True),
        ("", "http://api.openai.com/v1", False),
        ("", "https://judge.invalid/v1", False),
        ("", "http://localhost:8000/v1", False),
        ("https://judge.invalid/v1", "https://JUDGE.invalid/v2", True),
        ("https://judge.invalid/v1", "https://api.openai.com/v1", False),
        ("http://judge.invalid/v1", None, False),
        ("http://localhost:8000/v1", None, True),
        ("http://localhost:8000/v1", "http://localhost:9000/v1", False),
    ],
)
def test_the_default_key_is_kept_for_its_own_host(monkeypatch, own_url, url, is_sent):
    keys = []
    monkeypatch.setattr("openai.AsyncOpenAI", lambda api_key, **_: keys.append(api_key))  # so nothing is sent
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", own_url)
    ChatServer(url, "OPENAI_API_KEY", timeout=1, retries=0, concurrency=1)
    assert (keys == [KEY]) == is_sent


def test_another_server_gets_only_a_key_that_is_named_for_it(server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", KEY)
    monkeypatch.setenv("JUDGE_KEY", "its-own")
    server.refusal = lambda _: None if server.requests[-1]["authorization"] == "Bearer its-own" else (401, "")
    with pytest.raises(UsageError, match="under another name, and pass key_variable"):
        judge_of(server)
    assert KEY not in str(server.requests)
    assert totals(judge_of(server, key_variable="JUDGE_KEY"), "cat") == [0.5]


@pytest.fixture
def by_animal(server):
    """Gives 10 if what is graded has the animal with which the rubric ends."""

    def grade(request):
        task, material = (message["content"] for message in request["messages"])
        animal = task.partition("\n\nReply with")[0].split()[-1]
        return "10" if animal in json.loads(material)["sentence"] else "0"

    server.refusal = grade


CRITERIA = [{"criterion": "A cat", "weight": 3}, {"criterion": "A dog"}, {"criterion": "A rat", "points": -2}]


@pytest.mark.parametrize("cell", [CRITERIA, json.dumps(CRITERIA)])
def test_a_rows_criteria_are_graded_one_by_one_and_weighted(server, by_animal, cell):
    sentences = [["cat dog. ", "cat rat. ", "dog. ", "rat."]]
    scores = judge_of(server, rubric=None).score_sentences(["p"], sentences, rubric=[cell])
    assert scores == [[4 / 4 / 4, (3 - 2) / 4 / 4, 1 / 4 / 4, 0]]


def test_a_row_without_a_rubric_has_the_judges(server, by_animal):
    judge = judge_of(server, rubric="A cat", rubric_column="own")
    assert judge(["p"] * 5, ["cat"] * 5, own=[None, " ", "[sic] dog", ["A cat", "A dog"], []]) == [1, 1, 0, 0.5, 1]


@pytest.mark.parametrize(
    "cell", [None, [{"weight": 1}], [{"criterion": "A", "weight": "high"}], [{"criterion": "A", "weight": -1}], 3]
)
def test_a_bad_rubric_is_refused_before_any_request(server, cell):
    with pytest.raises(UsageError, match='as its rubric, in the column "rubric"'):
        judge_of(server, rubric=None)(["p", "q"], ["cat", "cat"], rubric=["Good.", cell])
    assert not server.requests


def test_a_list_that_pandas_wrote_is_not_taken_for_a_text(server):
    with pytest.raises(UsageError, match="is no JSON"):
        judge_of(server, rubric=None)(["p"], ["cat"], rubric=[str(CRITERIA)])


def test_what_is_no_chat_completion_is_unreadable(server):
    cut = {"choices": [{"finish_reason": "length", "message": {"content": "1"}}]}
    bodies = ["<html>", "[]", "{}", '{"choices": []}', '{"choices": [{"message": {}}]}', json.dumps(cut)]
    judge = judge_of(server, lambda material: (200, bodies[int(material["sentence"])]))
    assert totals(judge, *"012345") == [None] * 6


def test_past_the_share_a_direct_call_raises_and_stops_asking(server):
    judge = judge_of(server, nonsense_about_dogs, max_unreadable=0.1, concurrency=1)
    assert totals(judge, *["dog"] * 5, *["cat"] * 45).count(None) == 5
    assert totals(judge, *["dog"] * 3).count(None) == 3  # a new count, which the next call adds to
    with pytest.raises(RewardError, match=r"at least 6 of 6 requests.*Woof"):
        totals(judge, *["dog"] * 3)
    server.requests.clear()
    with pytest.raises(RewardError, match="at least 31 of 300"):
        totals(judge, *["dog"] * 300)
    assert len(server.requests) < 300 and totals(judge, "cat") == [0.5]


@pytest.mark.parametrize("default", [None, -1.0])
def test_an_unreadable_row_is_not_paid_by_the_other_rewards_alone(server, tmp_path, default):
    rewards = [judge_of(server, nonsense_about_dogs), tiny.cat_share]
    good, bad = "cat sat. a ran. </s>", "cat sat. dog ran. </s>"
    options = {"given": tiny.scripted(good, bad), "max_steps": 1, "max_completion_length": 5}
    run = tiny.trained(tmp_path, rewards=rewards, reward_on_error=default, **options)
    assert tiny.row_of(run.batches[0], good, "token_rewards") == [0, 0.25, 0, 0, 0.25]
    assert tiny.row_of(run.batches[0], bad, "tool_mask") == [default is not None] * 5
    assert tiny.logged(run, "reward") == [0.5 if default is None else (0.5 - 0.75) / 2]
    assert tiny.logged(run, "rewards/RemoteJudgeInstructor/unscored") == [0.5]


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_a_key_that_the_server_repeats_is_not_shown(server, caplog, status):
    def echo(material):
        said = f"{'x' * 190}{KEY}"  # over the end of what is shown
        return said if status == 200 else (status, said)

    caplog.set_level(logging.DEBUG)
    judge = judge_of(server, echo, max_unreadable=0, retries=0)
    with pytest.raises(RewardError) as raised:
        totals(judge, "cat")
    assert KEY[:8] not in caplog.text + "".join(traceback.format_exception(raised.value)) + repr(vars(judge))


def test_a_wrong_set_up_is_refused_at_once_without_showing_the_key(server, monkeypatch):
    def refusal(**options):
        with pytest.raises(UsageError) as raised:
            RemoteJudgeInstructor("grader", "Cats.", **{"retries": 0} | options)
        assert KEY not in str(raised.value)
        return str(raised.value)

    assert "login or a query" in refusal(base_url=f"{server.url}?key={KEY}")
    assert "is no URL" in refusal(base_url=server.url.removeprefix("http://"))
    assert "no variable of the name" in refusal(key_variable=KEY)
    assert "concurrency" in refusal(concurrency=0) and "stream" in refusal(request_kwargs={"stream": True})
    server.answer = lambda _: (404, "There is no model grader.")
    assert "status 404, 'There is no model grader.'" in refusal()
    server.answer = lambda _: (401, KEY)
    assert "OPENAI_API_KEY was refused" in refusal()
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\u200b")
    assert "no header can carry" in refusal()
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "OPENAI_API_KEY is missing" in refusal()
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setattr("openai.AsyncOpenAI", None)  # so that no fault of ours can reach the client's default host
    assert "needs its server's address" in refusal()


def test_flags_that_need_each_other():
    with pytest.raises(UsageError, match="Pass --judge_rubric"):
        RewardOptions(["remote:grader"])
    with pytest.raises(UsageError, match="judge_timeout has no effect without a remote:MODEL"):
        RewardOptions(judge_timeout=5)


@pytest.mark.slow
def test_a_recipe_saves_before_it_stops_and_resumes_and_no_file_has_the_key(server, tmp_path):
    (tmp_path / "judge.yaml").write_text(
        f"reward_funcs: [remote:org/grader:8b]\njudge_rubric: More cats.\njudge_base_url: {server.url}\n"
        "judge_scope: text\njudge_max_unreadable: 0\njudge_request_kwargs: {max_tokens: 50}\njudge_columns: summary\n"
    )
    out = tmp_path / "run"
    flags = [*recipes.inputs(tmp_path, "gpt2"), *recipes.QUICK, "--config", tmp_path / "judge.yaml"]
    flags += ["--output_dir", out, "--max_steps", 4, "--eval_steps", 1, "--load_best_model_at_end"]
    flags += ["--eval_temperature", 1]
    server.answer = lambda material: f"Who is {KEY}?" if (out / "checkpoint-1").exists() else count_cats(material)
    with pytest.raises(RewardError, match=r"Who is \[key\].*Step 3 is saved"):
        recipes.call("recipes/summarize_ppo.py", *flags)
    assert resolve_resume(True, out).name == "checkpoint-3"
    server.answer = count_cats
    resumed = ["--resume_from_checkpoint", "--judge_request_kwargs", '{"max_tokens": 50}']
    recipes.call("recipes/summarize_ppo.py", *flags, *resumed)
    assert recipes.report(out)["steps"] == 4 and "reward" in recipes.report(out)["gain"]
    assert {(each["model"], each["max_tokens"]) for each in server.requests} == {("org/grader:8b", 50)}
    assert materials(server)[-1]["summary"] == "cat sat. dog ran."
    assert not [path for path in out.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.matrix
@pytest.mark.parametrize("config", ["multi_gpu", "deepspeed_zero3"])
def test_all_ranks_save_and_stop_when_the_judge_fails_on_one(server, tmp_path, config):
    job = {"kind": "gpt2", "max_steps": 5}
    with serving(lambda _: "Woof") as failing:
        printed = launch(tmp_path, config, {"run": job | {"judges": [server.url, failing.url]}}, succeeds=False)
    assert "Step 1 is saved" in printed
    assert resolve_resume(True, tmp_path / "run").name == "checkpoint-1"


def test_a_rows_bad_rubric_is_refused_before_training(tmp_path, server):
    rows = tiny.prompts().add_column("rubric", ["Cats."] * 15 + [""])
    with pytest.raises(UsageError, match="rubric"):
        tiny.trainer(tmp_path, rewards=RemoteJudgeInstructor("grader", base_url=server.url), data=rows)
