"""Model-written titles for the simulator's 20 topics. The three splits share no subject and no template."""

from pathlib import Path

import numpy as np
import yaml

from trl_ext.errors import UsageError

_SUBJECTS: dict[str, list[str]] = yaml.safe_load(Path(__file__).with_name("subjects.yaml").read_bytes())
_SPLITS = {
    "train": (
        slice(0, 12),
        ("{}", "All about {}", "A video on {}", "{}, explained", "Ten facts about {}", "Today: {}"),
    ),
    "validation": (slice(12, 15), ("Let's discuss {}", "{} for beginners")),
    "test": (slice(15, 20), ("A closer look at {}", "What you should know of {}", "{}: the full story")),
}


def item_wordings(split: str) -> np.ndarray:
    """The titles of a split, `(topics, titles)`."""
    if split not in _SPLITS:
        raise UsageError(f"wordings={split!r} is not one of: {', '.join(_SPLITS)}.")
    part, templates = _SPLITS[split]
    subjects = [listed[part] for listed in _SUBJECTS.values()]
    return np.array(
        [[template.format(subject) for subject in row for template in templates] for row in subjects], object
    )


def user_wordings() -> np.ndarray:
    """What a user says, `(topics, topics)`, by favourite and second favourite topic."""
    return np.array([[f"I like {first} and {second}" for second in _SUBJECTS] for first in _SUBJECTS], object)
