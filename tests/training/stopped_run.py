"""A run with the options in its second argument, whose second step lasts until the file `go` appears."""

import json
import os
import sys
import time
from pathlib import Path

import transformers

from tests import tiny


class Wait(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            (folder / "pid.draft").write_text(str(os.getpid()))
            (folder / "pid.draft").rename(folder / "pid")
            while not (folder / "go").exists():
                time.sleep(0.05)
            print("more than a pipe holds\n" * 10_000, file=sys.stderr)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tiny.trained(folder / "run", data=tiny.prompts(99), callbacks=[Wait()], max_steps=50, **json.loads(sys.argv[2]))
