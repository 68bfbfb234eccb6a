from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from datasets import Dataset, Features, Json, Value, concatenate_datasets

from trl_ext.data.files import fingerprint, read_table, with_row_numbers

ROWS = [{"prompt": f"text {row}", "summary": "é" * (row % 3), "id": row} for row in range(2500)]


@pytest.mark.parametrize("edit", [{"prompt": "other"}, {"summary": "other"}, {"id": -1}])
def test_any_cell_counts(edit):
    edited = [*ROWS[:1001], ROWS[1001] | edit, *ROWS[1002:]]
    assert fingerprint(Dataset.from_list(edited)) != fingerprint(Dataset.from_list(ROWS))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["ab", "c"], ["a", "bc"]),
        ([["a", "b"], []], [["a"], ["b"]]),
        ([[{"role": "user", "content": "a"}], None], [[{"role": "user", "content": "b"}], None]),
        ([{"a": 1}, None], [{"b": 1}, None]),
        ([b"\xff", None], [b"\xfe", None]),
        ([None, None], [0.5, None]),
        ([datetime(2020, 1, 1), None], [timedelta(1), None]),
        ([Decimal("1.5"), None], [True, None]),
    ],
    ids=str,
)
def test_cells_of_any_type_count(first, second):
    assert len({fingerprint(Dataset.from_dict({"prompt": ["a", "b"], "x": cells})) for cells in (first, second)}) == 2


def test_free_json_counts():
    features = Features(prompt=Value("string"), x=Json())
    tables = [Dataset.from_dict({"prompt": ["a"], "x": [{"k": value}]}, features) for value in (1, 2)]
    assert fingerprint(tables[0]) != fingerprint(tables[1])


def test_the_format_the_chunks_and_the_order_of_columns_do_not(tmp_path):
    table = Dataset.from_list(ROWS)
    table.to_csv(tmp_path / "a.csv")
    table.to_json(tmp_path / "b.jsonl")
    table.to_parquet(tmp_path / "c.parquet", batch_size=7)
    twins = [read_table(path) for path in tmp_path.iterdir()]
    twins += [concatenate_datasets([table.select(range(3)), table.select(range(3, 2500))]), with_row_numbers(table)]
    twins += [
        Dataset.from_list(ROWS[::-1]).select(range(2499, -1, -1)),
        table.select_columns(["id", "summary", "prompt"]),
    ]
    twins.append(table.cast_column("prompt", Value("large_string")))
    assert set(map(fingerprint, twins)) == {fingerprint(table)}
