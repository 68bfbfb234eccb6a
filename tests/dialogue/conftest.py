import pytest

from tests.dialogue.helpers import QUICK, SMALL, run_recipe, write_database, write_town
from trl_ext.dialogue.database import Database
from trl_ext.dialogue.sample import sample_dialogues


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multiwoz")
    write_database(folder)
    return folder


@pytest.fixture(scope="session")
def database(data_dir):
    return Database.load(data_dir)


@pytest.fixture(scope="session")
def town():
    return Database.load()


@pytest.fixture(scope="session")
def town_goals():
    return [dialogue.goal for dialogue in sample_dialogues("test")]


@pytest.fixture(scope="session")
def town_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("town")
    write_town(folder)
    return folder


@pytest.fixture(scope="session")
def flags(town_dir):
    imitation = ("--imitation_batch_size", 16, "--imitation_patience", 1)
    return ("--data_dir", town_dir, *QUICK, *SMALL, *imitation, "--keep_model", "last")


@pytest.fixture(scope="session")
def finished(tmp_path_factory, flags):
    """The folder of a whole run. Tests only read it."""
    folder = tmp_path_factory.mktemp("finished")
    run_recipe(folder, *flags)
    return folder
