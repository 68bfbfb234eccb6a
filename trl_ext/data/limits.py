"""How large a row of a user's file may be. Each limit is far above real use, and stops a runaway file early."""

import pyarrow as pa

from trl_ext.errors import UsageError

MAX_ROW_BYTES = 32 * 2**20
MAX_DEPTH = 32
MAX_FIELDS = 10_000


def row_too_large(place: str) -> UsageError:
    return UsageError(
        f"{place}, starts a row of over {MAX_ROW_BYTES // 2**20} MiB, which is the limit. "
        "Look for a quote or a bracket that never closes, or split the text."
    )


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place}, nests lists or objects over {MAX_DEPTH} deep, which is the limit. Flatten them.")


def check_schema(schema: pa.Schema, source: object) -> None:
    """Refuse columns that nest too deeply, or that are too many with the keys of their objects."""
    count = 0
    for column in schema:
        level, depth = [column.type], 0
        while level:
            count, depth = count + len(level), depth + 1
            if depth > MAX_DEPTH:
                raise too_deep(f'{source}, column "{column.name}"')
            level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if count > MAX_FIELDS:
        raise UsageError(
            f"{source} has over {MAX_FIELDS:,} columns and keys, which is the limit. "
            "Give every row the same keys, and keep long runs of values in a list."
        )


def check_row_sizes(rows: pa.Table, source: object, first_row: int = 0) -> None:
    """Halves only the parts that are over the limit as a whole, so it reads next to nothing."""
    if rows.nbytes <= MAX_ROW_BYTES:
        return
    if len(rows) == 1:
        raise row_too_large(f"{source}, row {first_row} (counting from 0)")
    half = len(rows) // 2
    check_row_sizes(rows.slice(0, half), source, first_row)
    check_row_sizes(rows.slice(half), source, first_row + half)
