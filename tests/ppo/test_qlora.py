"""QLoRA with the real bitsandbytes, where that is installed."""

from importlib.util import find_spec

import pytest

from tests import tiny
from tests.scripts.recipes import call

pytestmark = [pytest.mark.matrix, pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes")]


@pytest.mark.parametrize("in_bf16", [False, True])
def test_an_adapter_on_four_bits_learns_resumes_and_is_used(tmp_path, capsys, monkeypatch, in_bf16):
    from bitsandbytes.nn import Linear4bit

    model, runs = tiny.saved(tmp_path / "model", tiny.model("llama", initializer_range=0.2)), []
    tiny.prompts(40).to_json(tmp_path / "rows.jsonl")
    flags = f"""--model_name_or_path {model} --train_file {tmp_path}/rows.jsonl --reward_funcs tests.tiny.cat_share
        --use_peft --load_in_4bit --lora_target_modules all-linear --learning_rate 0.02 --lr_scheduler_type constant
        --adv_estimator grpo --per_device_train_batch_size 16 --steps_per_generation 1 --max_completion_length 4
        --logging_steps 1 --bf16 {in_bf16} --keep_model last --report_to none --output_dir {tmp_path}/run""".split()
    monkeypatch.setattr("trl_ext.ppo.PPOTrainer._before_wrapping", lambda trainer: runs.append(trainer))
    call("recipes/rlhf_ppo.py", *flags, "--max_steps", 8)
    call("recipes/rlhf_ppo.py", *flags, "--max_steps", 16, "--resume_from_checkpoint")
    assert any(isinstance(layer, Linear4bit) for layer in runs[1].model.modules())
    rewards = tiny.logged(runs[1], "reward")
    assert len(rewards) == 16 and rewards[-1] > rewards[0] + 0.4 and tiny.logged(runs[1], "kl")[0] == 0
    capsys.readouterr()
    (tmp_path / "new.txt").write_text("a b\n")
    call("trl_ext/commands/predict.py", "--model_name_or_path", tmp_path / "run", "--input_file", tmp_path / "new.txt")
    assert "cat cat" in capsys.readouterr().out
