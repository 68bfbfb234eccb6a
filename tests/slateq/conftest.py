import gc

import pytest


@pytest.fixture(autouse=True, scope="package")
def _quick_collections():
    """Trainer collects garbage at each start. Walking every imported module would take longer than these runs."""
    gc.freeze()
    yield
    gc.unfreeze()
