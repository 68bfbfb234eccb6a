"""Earlier releases of TRL, each in an environment of its own with our build of torch."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

REQUIREMENTS = {
    "trl-0.11.4": ["trl==0.11.4", "transformers==4.45.2", "accelerate==1.0.1", "datasets<4", "rich"],
    "trl-1.12.0": ["trl==1.12.0"],
    "trl-1.14.2": ["trl[peft]==1.14.2"],  # from 1.15 on, GRPO's fused head has no fast kernel for a CPU
}
DEFAULT_FOLDER = Path.home() / ".cache" / "trl_ext" / "peers"


def peer_python(name: str, folder: Path) -> Path:
    """The interpreter of a peer's environment, which is built on first use."""
    torch = "torch==" + version("torch").partition("+")[0]
    requirements = [*REQUIREMENTS[name], "rouge-score", torch]
    home = folder / name
    python, stamp = home / "bin" / "python", home / "requirements.txt"
    if not stamp.exists() or stamp.read_text().split() != requirements:
        print(f"Installing {name} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return python
