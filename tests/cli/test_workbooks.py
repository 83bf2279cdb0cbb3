import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from stackllm.cli._number_formats import shown
from stackllm.testing import forever

MOMENT = datetime(2026, 3, 4, 15, 6, 7)


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42, "General", "42"),
        (42.0, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (-1234567.891, "General", "-1234567.891"),
        (4111111111111111, "General", "4111111111111111"),
        (True, "General", "TRUE"),
        (501, "00000", "00501"),
        (12345678, "000-00-0000", "012-34-5678"),
        (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
        (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
        (7, '"INV-"0000', "INV-0007"),
        (7, "@", "7"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (-0.001, "0.00", "0.00"),
        (1234567.5, "#,##0", "1,234,568"),
        (1234567, '0.0,,"M"', "1.2M"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (0.00099999, "0.00E+00", "1.00E-03"),
        (1.5, "# ?/?", "1 1/2"),
        (3, ";;;", "3"),
        (MOMENT, "mm-dd-yy", "2026-03-04"),
        (MOMENT, "m/d/yy h:mm", "2026-03-04 15:06"),
        (MOMENT, "dd\\.mm\\.yyyy", "04.03.2026"),
        (MOMENT, "[$-409]dddd, mmmm d, yyyy;@", "Wednesday, March 4, 2026"),
        (date(2026, 3, 4), "d-mmm-yy", "4-Mar-26"),
        (MOMENT, "yyyy-mm-dd h:mm:ss AM/PM", "2026-03-04 3:06:07 PM"),
        (time(0, 6, 7, 500_000), "mm:ss.0", "06:07.5"),
        (timedelta(hours=26, minutes=3), "[h]:mm:ss", "26:03:00"),
    ],
)
def test_a_value_reads_as_its_format_shows_it(value, number_format, text):
    assert shown(value, number_format) == text


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["Orders, March"], [], ["zip", "day", "text"], [501, date(2026, 3, 4), "Late"]):
        book.active.append(row)
    book.active["A4"].number_format, book.active["B4"].number_format = "00000", "d mmm yyyy"
    return book


@pytest.fixture
def job(run, model, book, tmp_path):
    server = model(forever(lambda received: job.reply))

    def job(*options, reply="Fine.", out="out.xlsx", saves=True):
        job.reply = reply
        if saves:
            book.save(tmp_path / "rows.xlsx")
        files = (tmp_path / "rows.xlsx", "-o", tmp_path / out)
        result = run("bulk", *files, *server, "-p", "{zip} {day}: {text}", *options)
        job.sent = sorted(received.text for received in model.simulator.calls)
        return result

    return job


def test_cells_reach_the_prompt_as_shown_and_keep_their_types_in_the_output(job, tmp_path):
    assert (job().status, job.sent) == (0, ["00501 4 Mar 2026: Late"])
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [cell.value for cell in header] == ["zip", "day", "text", "answer", "error", "cost"]
    assert [cell.value for cell in row[:5]] == [501, datetime(2026, 3, 4), "Late", "Fine.", None]
    assert row[0].number_format == "00000"


@pytest.mark.parametrize(
    ("reply", "stored"),
    [("=1+1", "=1+1"), ("#N/A", "#N/A"), ("a\x1bb _x0041_", "a_x001B_b _x005F_x0041_")],
)
def test_a_reply_is_stored_as_text(job, tmp_path, reply, stored):
    job(reply=reply)
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["D2"]
    assert (cell.value, cell.data_type) == (stored, "s")


def test_a_reply_too_long_for_a_cell_is_kept_and_not_cut(job, tmp_path):
    assert "32,767" in job(reply="x" * 40_000).error_line
    assert not (tmp_path / "out.xlsx").exists()
    assert job("--checkpoint", tmp_path / "out.xlsx.checkpoint", out="out.csv").status == 0
    assert (len(job.sent), (tmp_path / "out.csv").read_text().count("x" * 40_000)) == (1, 1)


def test_a_merged_cell_shows_in_each_of_its_rows(job, book):
    book.active.append([None, None, "Lost"])
    book.active.merge_cells("A4:A5")
    job()
    assert job.sent == ["00501 4 Mar 2026: Late", "00501 : Lost"]


def test_the_sheet_with_the_columns_is_read_and_two_need_a_choice(job, book):
    book.create_sheet("Notes", 0).append(["Read me first"])
    book.copy_worksheet(book.worksheets[1]).title = "April"
    assert "['Sheet', 'April']; choose one with --sheet" in job().error_line
    assert "has no sheet 'May'" in job("--sheet", "May").error_line
    book["April"].sheet_state = "hidden"
    assert (job().status, len(job.sent)) == (0, 1)


def test_a_wider_row_that_names_the_columns_isnt_taken_for_the_header(job, book):
    book.active.append(["zip", "day", "text", "a note in the margin"])
    assert "row 3 ('zip, day, text') and row 5" in job().error_line


@pytest.mark.parametrize("cell", ["C4", "D4", "D3"], ids=["prompted", "only copied", "header"])
def test_a_formula_that_was_never_calculated_isnt_read_as_empty(job, book, cell):
    book.active[cell] = '=UPPER("late")'
    assert f"cell {cell} of 'Sheet': its formula has no saved value" in job().error_line
    assert job.sent == []


def test_a_formula_above_the_header_needs_no_value(job, book):
    book.active["B1"] = "=TODAY()"
    assert (job().status, len(job.sent)) == (0, 1)


@pytest.mark.parametrize(
    ("cell", "refused"),
    [
        ('<c r="D4" t="str"><f>A1</f><v></v></c>', None),
        ('<c r="D4"><f>1-1</f><v>0</v></c>', None),
        ('<c r="D4" t="str"><f>A1</f></c>', "cell D4"),
        ("<c><f>A1</f></c>", "a cell in row 4"),
    ],
)
def test_an_empty_or_zero_result_is_told_from_no_result(job, book, tmp_path, cell, refused):
    book.active["D4"] = "=A1"
    book.save(tmp_path / "saved.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "saved.xlsx") as saved,
        zipfile.ZipFile(tmp_path / "rows.xlsx", "w") as edited,
    ):
        for name in saved.namelist():
            edited.writestr(name, re.sub(rb'<c r="D4".*?</c>', cell.encode(), saved.read(name)))
    result = job(saves=False)
    if refused:
        assert f"{refused} of 'Sheet': its formula has no saved value" in result.error_line
    else:
        assert (result.status, len(job.sent)) == (0, 1)


def test_a_file_that_isnt_a_readable_workbook_is_named(job, tmp_path):
    (tmp_path / "rows.xlsx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    assert "an .xls workbook, or has a password" in job(saves=False).error_line
    with zipfile.ZipFile(tmp_path / "rows.xlsx", "w") as archive:
        archive.writestr("content.xml", "<document/>")
    assert "can't be read as an .xlsx workbook" in job(saves=False).error_line
