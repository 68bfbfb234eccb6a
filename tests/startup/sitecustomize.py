"""Python runs this first in each process that a test starts. Collections would take a quarter of its imports' time."""

import gc

gc.set_threshold(200_000)
