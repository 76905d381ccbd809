"""Excel workbooks."""

import datetime

from tests.data_utils.file_samples import (
    HEADER,
    TICKETS,
    load,
    refusal,
    rows_of,
    save_workbook,
)


def test_the_table_is_found_among_notes_titles_and_margins(tmp_path):
    table = [[None, *row, datetime.date(2024, 1, day)] for day, row in enumerate(TICKETS, 1)]
    rows = [["Tickets of May"], [], [None, *HEADER, "opened"], *table[:2], [], *table[2:]]
    assert rows_of(load(save_workbook(tmp_path, notes=[["Read me first"]], data=rows))) == TICKETS


def test_several_sheets_of_data_need_the_option(tmp_path):
    path = save_workbook(tmp_path, May=[HEADER, *TICKETS[:3]], June=[HEADER, *TICKETS[3:]])
    assert "'May', 'June'. Choose one with --data.sheet" in refusal(path)
    assert "has no sheet 'July'" in refusal(path, sheet="July")
    assert rows_of(load(path, sheet="june")) == TICKETS[3:]


def test_a_sheet_s_rows_are_numbered_as_the_spreadsheet_shows_them(tmp_path):
    rows = [[], ["text", "score"], ["first text", 1.5], [], ["second text", 2], ["third text", "high"]]
    assert "sheet 'data', row 6: the label 'high'" in refusal(save_workbook(tmp_path, data=rows))
