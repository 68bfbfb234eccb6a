"""Started on two ranks by test_processes.py: whole and resumed runs, each of whose weights it saves."""

import sys
from pathlib import Path

from safetensors.torch import save_file

from tests.slateq.helpers import bait_logs, simulator, text_model, train

ON_LOGS = {"train_dataset": bait_logs(), "eval_dataset": bait_logs(5), "optim": "sgd", "learning_rate": 0.01}
RUNS = {
    "online": lambda: {"env": simulator(time_limit=3), "replay": "prioritized"},
    "text": lambda: {"env": simulator(wordings="train"), "freeze_backbone": False} | text_model(),
    "logs": lambda: ON_LOGS | {"per_device_train_batch_size": 4},
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, settings in RUNS.items():
        whole = train(folder / name, save_strategy="steps", save_steps=2, **settings())
        checkpoint = str(folder / name / "checkpoint-2")
        resumed = train(folder / f"{name}-resumed", resume_from_checkpoint=checkpoint, **settings())
        assert whole.args.world_size == 2
        rank = whole.args.process_index
        for run, trainer in (("whole", whole), ("resumed", resumed)):
            weights = {key: weight.clone() for key, weight in trainer.model.state_dict().items()}
            save_file(weights, folder / f"{name}-{run}-{rank}.safetensors")
        if name == "online":
            (folder / f"users-{rank}.txt").write_text(str(whole._users.env.interests.sum()))
    (folder / f"likelihood-{rank}.txt").write_text(str(whole.evaluate()["eval_log_likelihood"]))
    whole.accelerator.end_training()
