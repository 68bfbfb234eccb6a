import gzip
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext.data.text import read_lines

NAMES = {"cp1252": "Windows-1252", "utf-32": "UTF-32", **dict.fromkeys(("utf-16", "utf-16-le", "utf-16-be"), "UTF-16")}


def read(folder, content):
    (folder / "a.txt").write_bytes(content)
    return list(read_lines(folder / "a.txt"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *NAMES])
@pytest.mark.parametrize(
    "lines",
    [["café"], ["\n", "price\n", "€1,000\n"], ["a plain row\n"] * 9000 + ["It’s late\n"]],
    ids=["word", "short", "late"],
)
def test_any_encoding_but_utf8_is_named(tmp_path, caplog, lines, encoding, pack):
    assert read(tmp_path, pack("".join(lines).replace("\n", "\r\n").encode(encoding))) == lines
    named = [f"{tmp_path / 'a.txt'} is not UTF-8; reading it as {NAMES[encoding]}."] if encoding in NAMES else []
    assert caplog.messages == named


@pytest.mark.parametrize("line", ["ε=0.1:", "\u200eAnother", "Ã©", "é # coding: cp1252", "\x1b[0m\x07"])
def test_odd_utf8_is_utf8(tmp_path, caplog, line):
    assert read(tmp_path, f"document\n{line}\n".encode()) == ["document\n", f"{line}\n"]
    assert not caplog.messages


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff`"), min_size=1))
def test_any_utf8_is_utf8(tmp_path_factory, text):
    assert "".join(read(tmp_path_factory.mktemp("text"), text.encode())) == text


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("filler", ["天气", "😊"])
def test_the_sample_may_end_inside_a_character(tmp_path, filler, encoding, shift):
    lines = ["document" + "s" * shift + "\n", filler * 9000]
    assert read(tmp_path, "".join(lines).encode(encoding)) == lines


def test_a_pipe_is_read():
    source, sink = os.pipe()
    with os.fdopen(source, "rb"):
        with os.fdopen(sink, "wb") as file:
            file.write("run_name: café\n".encode("cp1252"))
        assert list(read_lines(Path(f"/dev/fd/{source}"))) == ["run_name: café\n"]
