import pytest

from tests.records import model_table, option_reference, public_names


def test_no_public_name_is_lost_changed_or_added_unnoticed():
    promised, present = set(public_names.PATH.read_text().splitlines()), set(public_names.generate().splitlines())
    assert not sorted(promised - present), "Users' programs would break. If that is meant, say so in the changelog."
    assert not sorted(present - promised), "These become promises. If that is meant, run `make records`."


@pytest.mark.parametrize("page", [option_reference, model_table])
def test_a_generated_page_is_current(page):
    assert page.PATH.read_text(encoding="utf-8") == page.generate(), "Run `make records`."
