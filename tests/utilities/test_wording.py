"""Tables for the terminal."""

import pytest

from pipetune.utilities import terminal, wording


@pytest.mark.parametrize(
    ("character", "shown"), [("\n", r"\n"), ("\r", r"\r"), ("\t", r"\t"), ("\x1b", r"\x1b"), ("\u2028", r"\u2028")]
)
def test_a_control_character_keeps_rows_and_columns_whole(character, shown):
    table = wording.table([f"x{character}", "rows"], [[f"a{character}b", 1], ["c", 2]])
    header, first, second = terminal.printable(table).splitlines()
    assert first.split() == [f"a{shown}b", "1"]
    assert header.index("rows") == first.rindex("1") == second.index("2")
