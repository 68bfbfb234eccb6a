import json
import shutil

import pytest

from tests import tiny
from tests.dialogue.helpers import acts, follow_rules
from trl_ext.dialogue import DialoguePolicy
from trl_ext.errors import UsageError


def answer(policy, text):
    return [tuple(act) for act in policy.respond([list(act) for act in acts(text)])]


def test_a_dialogue_in_another_simulators_habits(data_dir):
    """A bare opening, acts that MultiWOZ's corpus lacks, "the same", a constraint after a request, rare domains."""
    policy = DialoguePolicy.from_rules(data_dir)
    birch = "Hotel-Inform(Name=birch & beech)"
    for user, system in [
        ("general-greet()", "general-reqmore()"),
        ("Restaurant-Inform() Restaurant-Inform(Price=expensive)", "Restaurant-NoOffer()"),
        ("Hotel-Inform(Price=in the same price range as the restaurant) Hotel-Inform(Choice=any)", birch),
        ("Hotel-Inform(NotBook=none) Hotel-Request(Post)", f"{birch} Hotel-Inform(Post=p222)"),
        ("Train-Request(Arrive)", "Train-Inform(Arrive=10:00)"),
        ("Train-Inform(Leave=10:30)", "Train-Inform(Arrive=12:00)"),
        (
            "Hospital-Inform(Department=oncology) Hospital-Request(Phone) Police-Request(Phone)",
            "Hospital-Inform(Department=oncology) Hospital-Inform(Phone=72) Police-Inform(Name=Parkside) "
            "Police-Inform(Phone=999)",
        ),
        ("general-thank() general-bye()", "general-bye()"),
    ]:
        assert answer(policy, user) == acts(system)
    policy.reset()
    assert answer(policy, "Hotel-Request(Post)")[-1] == ("Inform", "Hotel", "Post", "p111")


def test_a_request_that_the_model_missed_is_answered_when_it_is_repeated(database):
    policy = DialoguePolicy(lambda _: "more", database)
    more, post = acts("general-reqmore()"), ("Inform", "Hotel", "Post", "p111")
    first, second, third = (answer(policy, "Hotel-Request(Post)") for _ in range(3))
    assert (first, second[-1], third, policy.fallback_turns) == (more, post, more, 1)
    alone = DialoguePolicy(lambda _: "more", database, fallback=False)
    assert ([answer(alone, "Hotel-Request(Post)") for _ in range(3)], alone.fallback_turns) == ([more] * 3, 0)


def test_what_cannot_be_used_is_named_and_counted(database, caplog):
    policy = DialoguePolicy(follow_rules, database)
    for _ in range(12):
        answer(policy, "Hotel-Inform(Pets=yes) Hotel-Inform(Area=east) Hotel-Request(Ref) general-thank()")
    answer(policy, "Bus-Inform(Day=monday) Hotel-Deny(Area=east) Hotel-Request(Pool)")
    once = ("the domain Bus", "the act Hotel-Deny", "the slot Hotel-Request(Pool)")
    assert policy.unusable == {"the slot Hotel-Inform(Pets)": 12, **dict.fromkeys(once, 1)}
    said = [message.removeprefix("The policy passes over ").split(". ")[0] for message in caplog.messages]
    assert said == [*(f"the slot Hotel-Inform(Pets) ({count})" for count in (1, 10)), *(f"{each} (1)" for each in once)]


def test_gibberish_is_counted_and_the_answer_is_never_empty(database):
    policy = DialoguePolicy(lambda _: "lorem ipsum", database)
    assert [policy.respond([]), policy.respond([["Inform", "Bus", "x", 1]])] == [
        [["reqmore", "general", "none", "none"]]
    ] * 2
    assert policy.unparsed_acts == 2


@pytest.mark.slow
@pytest.mark.parametrize(("split", "fallback"), [("test", False), ("fallback", True)])
def test_serving_says_what_evaluation_saw(finished, town_dir, split, fallback):
    policy = DialoguePolicy.from_pretrained(finished, town_dir, fallback=fallback)
    compared = 0
    for line in (finished / f"predictions/{split}-step-6.jsonl").read_text().splitlines():
        policy.reset()
        for turn in json.loads(line)["turns"]:
            user, system = turn["details"]["user"], turn["details"]["system"]
            if any(act[0] == "NoBook" for act in system):  # only the simulator's houses are ever full
                break
            assert policy.respond(user) == (system or [["reqmore", "general", "none", "none"]])
            compared += any(act[0] == "Inform" for act in system)
    assert compared > 20
    assert bool(policy.fallback_turns) == fallback


@pytest.mark.slow
def test_what_is_no_dialogue_policy_is_refused(tmp_path, finished):
    with pytest.raises(UsageError, match="nowhere"):
        DialoguePolicy.from_pretrained(tmp_path / "nowhere")
    with pytest.raises(UsageError, match="not a dialogue policy"):
        DialoguePolicy.from_pretrained(tiny.saved(tmp_path / "other", tiny.model()))
    path = shutil.copytree(finished / "imitation", tmp_path / "newer") / "tokenizer_config.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(UsageError, match="99"):
        DialoguePolicy.from_pretrained(path.parent)
