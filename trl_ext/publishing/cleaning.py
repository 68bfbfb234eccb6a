"""A model's folder as others may read it: with no secret, and no path of this machine."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from trl_ext.models.critic import CRITIC_FILE
from trl_ext.options.secrets import without_secrets

# Settings, by name, whose text is always a path; is a Hub id or a path; or has such parts, as in judge:MODEL.
_PATHS = re.compile(r"(.*_)?(file|dir|folder)|resume_from_checkpoint|deepspeed|(fsdp|accelerator)_config")
_IDS = re.compile(r"(.*_)?path|dataset_name|faithfulness_model")
_NAMED = ("reward_funcs", "metrics")
_TEXTS = re.compile(r"(.*_)?(template|prompt|rubric|regex|tokens?|strings)|content")
_PLAINLY_A_PATH = re.compile(r"(/[^/\s]+|~|\.\.?)/|[A-Za-z]:[\\/]|\\\\\w")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_PROMPTS = ("prompt_template", "system_prompt", "judge_rubric", "judge_base_url")


def hub_id(name: str | None, local: Collection[str] = ()) -> str | None:
    """`name`, unless it is a path. `local` lists names that were paths where the run took place."""
    return name if name and _HUB_ID.fullmatch(name) and name not in local and not Path(name).exists() else None


def local_names(config: Mapping[str, Any]) -> list[str]:
    """Only the run can tell whether `runs/sft-1` is a folder or a Hub id, so its report records the answer."""
    names = [value for key, value in config.items() if _IDS.fullmatch(key) and isinstance(value, str)]
    names += [part for key in _NAMED for entry in config.get(key) or () for part in entry.split(":")]
    return sorted({name for name in names if _HUB_ID.fullmatch(name) and not hub_id(name)})


def public_report(report: Mapping[str, Any]) -> dict[str, Any]:
    """Scores and settings, without the wording of prompts."""
    public: dict[str, Any] = _public(without_secrets(dict(report)), report.get("local_names", ()))
    public.pop("local_names", None)
    public.get("config", {}).update({name: None for name in _PROMPTS if name in public.get("config", {})})
    return public


def clean_settings(folder: Path, local: Collection[str] = ()) -> None:
    """Rewrite the settings in a copy of a model's folder. A run's own folder needs its paths."""
    for path in folder.rglob("*config.json"):
        settings = json.loads(path.read_text(encoding="utf-8"))
        public = _public(without_secrets(settings), local)
        if public != settings:
            path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    if (folder / CRITIC_FILE).exists():
        _clean_critic(folder / CRITIC_FILE, local)


def _clean_critic(path: Path, local: Collection[str]) -> None:
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["critic"])
    if "config" in metadata:
        metadata["config"] = json.dumps(_public(json.loads(metadata["config"]), local))
        draft = path.with_suffix(".draft")  # the tensors are mapped from the old file
        save_file(load_file(path), draft, {"critic": json.dumps(metadata)})
        draft.replace(path)


def _public(value: Any, local: Collection[str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _public(item, local, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(item, local, key) for item in value]
    if not isinstance(value, str) or _TEXTS.fullmatch(key):
        return value
    if key in _NAMED:
        return ":".join(hub_id(part, local) or Path(part).name for part in value.split(":"))
    if key == "_name_or_path":  # only a record of where a config came from, which transformers reads as text
        return ""
    if _IDS.fullmatch(key):
        return hub_id(value, local)
    return None if _PATHS.fullmatch(key) or _PLAINLY_A_PATH.match(value) else value
