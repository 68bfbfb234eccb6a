import pytest

from tests.scripts.recipes import call, inputs

CHECK = "trl_ext/commands/check.py"
PAYS_FOR_LENGTH = "def length(completions, **_):\n    return [len(text) for text in completions]\n"


@pytest.fixture
def flags(tmp_path):
    return [*inputs(tmp_path)[:2], "--max_completion_length", 4, "--num_rows", 6]


def test_rouge_passes(flags, capsys):
    call(CHECK, *flags, "--strict")
    output = capsys.readouterr().out
    assert "Passed" in output and "warning" not in output
    for kind in (
        "reference",
        "model's output",
        "empty",
        "filler",
        "loop",
        "run-on sentence",
        "fragments",
        "first words",
        "repeated sentence",
        "document's start",
        "another row's summary",
    ):
        assert kind in output


def test_plain_rouge_is_flagged_for_filler(flags, capsys):
    with pytest.raises(SystemExit, match="1"):
        call(CHECK, *flags, "--reward_funcs", "rouge1", "--junk_penalty", 0, "--strict")
    output = capsys.readouterr().out
    assert output.count("warning:") == 1 and 'warning: rouge1 gives "filler"' in output


def test_a_reward_that_pays_for_length_is_flagged(tmp_path, flags, capsys):
    (tmp_path / "rewards.py").write_text(PAYS_FOR_LENGTH)
    with pytest.raises(SystemExit, match="1"):
        call(CHECK, *flags, "--reward_funcs", "rouge1", f"{tmp_path}/rewards.py:length", "--strict")
    output = capsys.readouterr().out
    assert 'warning: weighted total gives "repeated sentence"' in output and "warning: rouge1" not in output


def test_without_references_the_models_output_is_the_text_to_beat(tmp_path, flags, capsys):
    (tmp_path / "rewards.py").write_text(PAYS_FOR_LENGTH.replace("len(text)", "-len(text)"))
    (tmp_path / "prompts.csv").write_text("prompt\na b\nc d\n")
    call(CHECK, *flags, "--train_file", tmp_path / "prompts.csv", "--reward_funcs", f"{tmp_path}/rewards.py:length")
    assert 'gives "empty" 0, and the model\'s output only' in capsys.readouterr().out


@pytest.mark.parametrize(("words", "percent", "passes"), [(250, 96, False), (16, 38, True)])
def test_the_share_that_is_cut_is_said_and_most_of_the_text_is_no_pass(tmp_path, flags, capsys, words, percent, passes):
    (tmp_path / "long.csv").write_text(f"document,summary\n{'a ' * words},cat sat.\n{'b ' * words},dog ran.\n")
    long = ["--train_file", tmp_path / "long.csv", "--max_prompt_length", 10, "--prompt_template", "{document}"]
    call(CHECK, *flags, *long)
    output = capsys.readouterr().out
    assert f"{'' if passes else 'warning: '}About {percent}% of these rows' text is cut, to fit in 10 tokens" in output
    assert ("Passed" in output) == passes
