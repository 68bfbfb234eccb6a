"""Loading a user's function or class, from a file or by its dotted name."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from trl_ext.errors import UsageError
from trl_ext.rewards.texts import RewardFunction


def from_file(path: Path, name: str) -> RewardFunction:
    """A function or an instance; a class is built with no arguments."""
    return _member(import_file(path.expanduser().resolve()), name, f"{path}:")


def from_module(module: str, name: str) -> RewardFunction:
    """The same, from an installed module or one under the working folder."""
    _make_importable(Path.cwd())
    with _naming_failure(module):
        imported = importlib.import_module(module)
    return _member(imported, name, f"{module}.")


def _member(module: ModuleType, name: str, prefix: str) -> RewardFunction:
    with _naming_failure(prefix + name):  # a package may import its parts on demand
        found = getattr(module, name, None)
    if not callable(found):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        known = ", ".join(getattr(module, "__all__", defined))
        raise UsageError(f'{prefix[:-1]} defines no "{name}" (it has: {known}). Write {prefix}NAME.')
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise UsageError(f"{prefix}{name} cannot be built without arguments: {error}. Give them defaults.") from error


@cache
def import_file(path: Path) -> ModuleType:
    """Its package, if it has one, is imported only when the file asks for it: that may need much that is not there."""
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Check the path.")
    spec = importlib.util.spec_from_file_location(".".join([*_package_of(path), f"trl_ext_user_{path.stem}"]), path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _make_importable(path.parent)  # so that it can import its neighbours, as a script can
    with _naming_failure(str(path)):
        spec.loader.exec_module(module)
    return module


def _package_of(path: Path) -> list[str]:
    """The packages around a file, outermost first; none where that name would import another package."""
    folders = list(takewhile(lambda each: each.name.isidentifier() and (each / "__init__.py").is_file(), path.parents))
    if not folders:
        return []
    _make_importable(folders[-1].parent)
    found = importlib.util.find_spec(folders[-1].name)
    is_this_one = found and found.origin and Path(found.origin).resolve().parent == folders[-1]
    return [folder.name for folder in reversed(folders)] if is_this_one else []


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextmanager
def _naming_failure(name: str) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        raise UsageError(
            f"{error.filename}, line {error.lineno}, is not valid Python: {error.msg}. Mend it."
        ) from error
    except ImportError as error:
        way_out = "Check the name, and install what is missing."
        if "relative import" in str(error):
            way_out = "Its folders each need an __init__.py, and the outermost a name that no other package has."
        raise UsageError(f"{name} cannot be imported: {str(error).rstrip('.')}. {way_out}") from error
