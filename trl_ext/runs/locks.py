"""One live run to an output folder.

The lock is the operating system's, on a file in the folder: it ends with its process, however that ends, and filelock
closes it in forked workers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

from trl_ext.errors import UsageError

LOCK_FILE = ".run.lock"

_scripts: list[ExitStack] = []
_held: dict[Path, FileLock] = {}
_holders: WeakValueDictionary[Path, ExitStack] = WeakValueDictionary()


@contextmanager
def locked(folder: Path) -> Iterator[FileLock]:
    """Keep other runs out of `folder`, or refuse if one is in it. The lock leaves nothing behind."""
    place = folder.resolve()
    if place in _held and _held[place].is_locked:
        yield _held[place]
        return
    new_folders = [each for each in (place, *place.parents) if not each.exists()]
    lock = FileLock(place / LOCK_FILE, thread_local=False)
    try:
        place.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(
            f"{folder} is the folder of a run that is still going. Pass another output_dir, or stop that run.",
            option="output_dir",
        ) from None
    except OSError as error:
        raise UsageError(
            f"{folder} cannot be written ({error}). Choose another output_dir.", option="output_dir"
        ) from error
    try:
        yield lock
    finally:
        if lock.is_locked:  # and not in a fork that is exiting
            with suppress(OSError):  # ends at the first folder that is not empty
                (place / LOCK_FILE).unlink()
                for each in new_folders:
                    each.rmdir()
            lock.release()


@contextmanager
def locked_for_all_ranks(folder: Path) -> Iterator[FileLock | None]:
    """The first rank takes the lock, and every rank hears of a refusal."""
    ranks, lock, refusal = PartialState(), None, None
    ranks.wait_for_everyone()  # every rank has chosen its folder before one creates it
    with ExitStack() as stack:
        if ranks.is_main_process:
            try:
                lock = stack.enter_context(locked(folder))
            except UsageError as error:
                refusal = str(error)
        (refusal,) = broadcast_object_list([refusal])
        if refusal:
            raise UsageError(refusal)
        yield lock


@contextmanager
def script_scope() -> Iterator[None]:
    """Around a recipe or a command, which `lock_for_script` may lock a folder for."""
    with ExitStack() as stack:
        _scripts.append(stack)
        stack.callback(_scripts.pop)
        yield


def lock_for_script(folder: Path) -> None:
    """Hold `folder` until the running script, if any, has ended. The script's own trainers share the lock."""
    if _scripts:
        lock = _scripts[-1].enter_context(locked_for_all_ranks(folder))
        if lock is not None:
            _held[folder.resolve()] = lock


def lock_while_referenced(folder: Path) -> object:
    """Hold `folder` for as long as the result is kept. Trainers of this process share the lock, as in a notebook."""
    place, stack = folder.resolve(), ExitStack()
    lock = stack.enter_context(locked_for_all_ranks(folder))
    if place in _holders:
        return _holders[place]
    if lock is not None:
        _held[place] = lock
    holder = _holders[place] = ExitStack()
    finalize(holder, stack.close)
    return holder
