"""Each script sets `x`, and the value beside it is the one that bash passes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.errors import UsageError
from trl_ext.verl import from_verl
from trl_ext.verl.script import read_overrides

TRAINER = "python3 -m verl.trainer.main_ppo"
LAUNCH = f'\n{TRAINER} data.seed=1 a.x="$x"'
DECIDED = {
    'd=gpu; x=1; if [ "$d" = npu ]; then x=2; elif [[ $d == g* && -z ${NOPE:-} ]]; then x=3; else x=4; fi': "3",
    'd=gpu; x=1; if [[ $d == "g*" ]] || [ ! -n "$d" -o 2 -lt 1 ]; then x=2; fi': "1",
    "case ${D:-gpu} in npu) x=1 ;; cpu | gpu) x=2 ;; *) x=3 ;; esac": "2",
    "x=; case a in a) x+=1 ;& b) x+=2 ;;& c) x+=3 ;; *) x+=4 ;; esac": "124",
    "n=1; [ $n -gt 1 ] && x=many || x=one": "one",
    "x=1; if false && [ -d somewhere ]; then x=2; fi": "1",
    "x=1; if [ -d somewhere ]; then x=2; exit 1; fi": "1",
    "if [ -d somewhere ]; then x=1; else x=1; y=2; fi": "1",
    "a=3; b=$((a * 4)); x=$(((a + $b) / 2))/$((-7 / 2))/$((-7 % 2))": "7/-3/-1",
    "x=1; if (( 8 % 3 != 0 )); then x=2; fi": "2",
    "a=; x=${a:-1}${a-2}${a:+3}${a+4}${b:=5}$b": "1455",
    "a=p; b=q; x=$a/$b.c\\\n\"-$a\"'$b'": "p/q.c-p$b",
    'a=(p "q r"); a+=(s) # it\'s\nx="${#a[@]} ${a[1]} ${a[*]}"': "3 q r p q r s",
    "x=1 # not continued \\\nx=2": "2",
    "x=1; x=2 true; (x=3); x=4 | cat": "1",
    'x=1; y=0; set_both() { local x=$1; y=$x; return; y=9; }; never() { x=5; }; set_both 2; x="$x$y"': "12",
    "x=; for n in 1 2 3 4; do [ $n = 2 ] && continue; x+=$n; [ $n = 3 ] && break; done": "13",
    "x=1; while [[ $# -gt 0 ]]; do x=$2; shift 2; done": "1",
    "x=1\ncat > notes.txt <<'END'\nx=2 isn't read\nEND": "1",
    "x=1; unset x; x=${x:-2}; eval 'x+=3'": "23",
}


@pytest.mark.parametrize(("script", "value"), DECIDED.items())
def test_what_the_text_decides_is_followed(script, value):
    found = read_overrides(script + LAUNCH)
    assert (found.values, found.unread) == ({"data.seed": "1", "a.x": value}, [])


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("x=1\nif [ -d /data ]; then x=2; fi", "it is 2 or 1, by line 2 ([ -d /data ])"),
        ("[ -f a ] && y=1\nnvidia-smi && x=1 || x=2", "by line 2 (nvidia-smi),"),
        ("case $(hostname) in a*) x=1 ;; *) x=2 ;; esac", "it is 1 or 2"),
        ("x=$((2 * $(nproc)))", "$(nproc)"),
        ("x=$ROOT/a", "a.x=$ROOT/a"),
        ('x=${X:-}; : "${x:?set it}"', "a.x=$x"),
        ("a=p/q; x=${a##*/}", "${a##*/}"),
        ("x=1; read x", "$x of line 1"),
        ("x=1; ((x++))", "x++"),
        ("x=1; y=1; while [ -f a ]; do x=$y; y=2; done", "$x of the loop on line 1"),
        ("for x in *.parquet; do :; done", "$x of line 1"),
    ],
)
def test_a_value_that_only_a_shell_could_tell_is_named_and_left_out(script, named):
    found = read_overrides(script + LAUNCH)
    assert found.values == {"data.seed": "1"}
    assert len(found.unread) == 1 and found.unread[0].startswith("a.x")
    assert named in found.unread[0]


def test_an_array_that_grows_on_an_undecided_branch_keeps_its_other_items():
    found = read_overrides(f'A=(a.x=1 a.y=1); [ -d b ] && A+=(a.y=2 a.z=3)\n{TRAINER} "${{A[@]}}" "$@" 2>&1 | tee log')
    assert found.values == {"a.x": "1"}
    assert [note.partition(",")[0] for note in found.unread] == ["a.y: it is 2 or 1", "a.z: it is 3 or not given"]


def test_a_script_that_probes_for_an_npu_is_read_for_gpus():
    conversion = from_verl(
        "KIND=${KIND:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}\n"
        'prompts=1024; case "$KIND" in gpu) ;; npu) prompts=16 ;; *) exit 1 ;; esac\n'
        f"{TRAINER} data.train_batch_size=$prompts actor_rollout_ref.rollout.n=5"
    )
    assert conversion.options["generation_batch_size"] == 5120 and "GPUs were taken" in conversion.not_carried_over[0]


@pytest.mark.parametrize(
    ("script", "note"),
    [
        (f"if true; then {TRAINER} a.x=1; else {TRAINER} a.x=2; fi", None),
        (f'echo {TRAINER} a.x=2; RUN=(uv run python3); "${{RUN[@]}}" -m verl.trainer.main_ppo a.x=1', None),
        (f'start() {{ "$@" a.x=1; }}; start {TRAINER}', None),
        (f'x=1; srun bash -c "{TRAINER} a.x=$x"', None),
        (f"until {TRAINER} a.x=1; do sleep 1; done", None),
        ("$ python verl/trainer/main_ppo.py `\n a.x=1", None),
        ("a.x=2 \\\n+a.x=1", None),
        (f"{TRAINER} a.x=2\n a.x=1", "bash would not pass it"),
        (f"{TRAINER} a.y=<your file> a.x=1", "a.y=<your file>"),
        (f"source settings.sh; {TRAINER} a.x=1", "settings.sh"),
        (f"{TRAINER} a.x=1 $MORE", "$MORE"),
        (f"[ $# -lt 2 ] && exit 1; {TRAINER} a.x=1", "exits before"),
        ("python3 -m recipe.dapo.main_dapo a.x=1", "main_dapo"),
    ],
)
def test_the_command_is_found_however_it_is_started(script, note):
    found = read_overrides(script)
    assert found.values == {"a.x": "1"} and [note in each for each in found.unread] == [True] * bool(note)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("torchrun -m verl.trainer.sft_trainer data.seed=1", "sft_trainer, which is no PPO run"),
        (f"for n in 1 2 3; do {TRAINER} data.seed=$n; done", "3 verl commands"),
        ("a=1\nif true; then" + LAUNCH, "no whole bash script"),
        ("A=(a.x=1" + LAUNCH, "never closed"),
        ("f() { f; }; f" + LAUNCH, "nested too deeply"),
        ("x=" + "$(" * 5000, "nested too deeply"),
        ("".join(f"[ -d {n} ] && v{n}=1\n" for n in range(7)) + LAUNCH, "too many conditions"),
    ],
    ids=lambda text: text[:20],
)
def test_a_script_that_cannot_be_followed_is_refused(script, message):
    with pytest.raises(UsageError, match=message):
        read_overrides(script)


_WORDS = (
    "if then else fi case in esac for while do done ! { } ( ) (( )) [ ] [[ ]] ; ;; && || | & < << > = -n x x=1 $x f"
)


@given(st.lists(st.sampled_from([*_WORDS.split(), "\n", "x=(", "f()", "local", "eval", "shift", "unset", "@", LAUNCH])))
def test_any_statements_are_read_or_refused(words):
    try:
        found = read_overrides(" ".join(words) + LAUNCH)
    except UsageError:
        return
    assert found.values["data.seed"] == "1"
