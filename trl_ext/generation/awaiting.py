"""Waiting for users' coroutines from code that is not async."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Sequence
from functools import cache
from typing import Any

from trl.trainer.utils import start_event_loop_in_daemon


def awaited(results: Sequence[Any]) -> list[Any]:
    """`results`, with the awaitable ones awaited side by side."""
    if not any(map(inspect.isawaitable, results)):
        return list(results)
    return asyncio.run_coroutine_threadsafe(gathered(results), _event_loop(os.getpid())).result()


async def gathered(results: Sequence[Awaitable[Any] | Any]) -> list[Any]:
    """All of them end before the first error is raised, so that none runs on into the next batch."""
    waiting = [each if inspect.isawaitable(each) else asyncio.sleep(0, each) for each in results]
    outcomes = await asyncio.gather(*waiting, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop for a process's lifetime, since async clients bind to the loop that they first ran on."""
    _, loop, ready = start_event_loop_in_daemon(name="trl_ext")
    ready.wait()
    return loop
