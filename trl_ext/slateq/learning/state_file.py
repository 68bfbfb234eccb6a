"""What a resume needs, in a file whose reading runs no code: NumPy arrays, and JSON for all that holds them."""

import json
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from trl_ext.errors import UsageError, check_format_version
from trl_ext.slateq.model.observations import number_names

_STATE_VERSION = 1
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def write_state(path: Path, state: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []
    layout = json.dumps({"format_version": _STATE_VERSION, "state": _pack(state, arrays)})
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, *arrays, layout=np.frombuffer(layout.encode(), np.uint8), allow_pickle=False)


def read_state(path: Path, way_out: str = "Resume from an earlier checkpoint.") -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            layout = json.loads(arrays["layout"].tobytes())
            check_format_version(layout.get("format_version"), _STATE_VERSION, path)
            return dict(_unpack(layout["state"], arrays))
    except UsageError:
        raise
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error}). {way_out}") from error


def check_storable(state: Any) -> None:
    _pack(state, [])


def _pack(value: Any, arrays: list[np.ndarray]) -> Any:
    """A plain value as it is, and any other as a list that starts with its kind."""
    if isinstance(value, np.ndarray) and value.dtype == object:  # texts and ids, which repeat a great deal
        distinct, codes = number_names(value)
        return ["objects", _pack(distinct, arrays), _pack(codes, arrays)]
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        return ["array" if isinstance(value, np.ndarray) else "number", f"arr_{len(arrays) - 1}"]
    if isinstance(value, torch.Tensor):
        return ["tensor", _pack(value.numpy(force=True), arrays)]
    if isinstance(value, dict):
        return ["dict", *([_pack(key, arrays), _pack(item, arrays)] for key, item in value.items())]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *(_pack(item, arrays) for item in value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"The environment's state_dict() holds a {type(value).__name__}, which a checkpoint cannot store. Return "
        "numbers, text, arrays and tensors, in lists and dicts; of a random generator, its bit_generator.state."
    )


def _unpack(packed: Any, arrays: Any) -> Any:
    match packed:
        case ["array", name]:
            return arrays[name]
        case ["number", name]:
            return arrays[name][()]
        case ["objects", distinct, codes]:
            return np.fromiter(_unpack(distinct, arrays), object)[_unpack(codes, arrays)]
        case ["tensor", array]:
            return torch.from_numpy(_unpack(array, arrays))
        case ["dict", *pairs]:
            return {_unpack(key, arrays): _unpack(item, arrays) for key, item in pairs}
        case [kind, *items]:
            return _SEQUENCES[kind](_unpack(item, arrays) for item in items)
    return packed
