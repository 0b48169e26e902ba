"""Numbers as spreadsheets write them, Parquet files and workbooks."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedkeel import UserError, read_table

AMOUNTS = [4094.32, -1234567.5, 987.0, 0.25, 1204.0]


def column(tmp_path, cells, delimiter=";", beside="1", **options):
    frame = pd.DataFrame({"x": cells, "other": beside})
    frame.to_csv(tmp_path / "t.csv", sep=delimiter, index=False)
    return read_table(tmp_path / "t.csv", ["x"], **options)[:, 0]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\u00a0,", "\u202f.", "'.", "\u2019."])
def test_grouped_numbers_are_read_as_pandas_reads_them_when_told_how(tmp_path, delimiter, marks):
    cells = [f"{x:,.2f}".removesuffix(".00").translate(str.maketrans(",.", marks)) for x in AMOUNTS]
    found = column(tmp_path, cells[::-1], delimiter)
    told = pd.read_csv(
        tmp_path / "t.csv", sep=delimiter, thousands=marks[0], decimal=marks[1], engine="python"
    )
    np.testing.assert_array_equal(found, told["x"].to_numpy(np.float32))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$4094.32", "-$5", "$-1,000.00", "($7.50)", "3"], [4094.32, -5, -1000, -7.5, 3]),
        (["4.094,32 €", "\u22125\u00a0€"], [4094.32, -5]),
        (["R$ 1.204", "R$ 1.204.000"], [1204, 1204000]),
        (["1,23,456.5", "1.5E+03"], [123456.5, 1500]),
        (["1.204", "0.125"], [1.204, 0.125]),
        (["1,204", "2,500"], [1.204, 2.5]),
    ],
)
def test_a_column_with_one_meaning_is_read(tmp_path, cells, values):
    np.testing.assert_array_equal(column(tmp_path, cells), np.float32(values))


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [(["1.204", "987"], ";"), (["1.204", "987"], ","), (["1,204", "987"], ";"), (["1.204"], "\t")],
)
def test_an_ambiguous_column_is_named_until_something_settles_it(tmp_path, cells, delimiter):
    for beside in ("1", "1.2.3"):
        with pytest.raises(UserError, match=r"line 2: 'x' is '1.204'.* decimal = \"comma\""):
            column(tmp_path, cells, delimiter, beside)
    small, large = ("point", "comma") if "." in cells[0] else ("comma", "point")
    assert column(tmp_path, cells, delimiter, decimal=small)[0] == np.float32(1.204)
    assert column(tmp_path, cells, delimiter, decimal=large)[0] == 1204
    assert column(tmp_path, cells, delimiter, "2,5" if large == "comma" else "2.5")[0] == 1204


@pytest.mark.parametrize("cell", ["12,34,5", "1 2", "(5)", "<5", "--5", "$5 €", "1.234,567.8"])
def test_what_is_no_number_is_named(tmp_path, cell):
    with pytest.raises(UserError, match=r"line 2: .* is not a plain number"):
        column(tmp_path, [cell])


def test_two_currencies_and_a_row_of_totals_are_refused(tmp_path):
    with pytest.raises(UserError, match="stands among amounts in"):
        column(tmp_path, ["$1", "£2"])
    with pytest.raises(UserError, match="line 5, holds totals"):
        column(tmp_path, [1, 2, 4, 7], beside=["a", "b", "c", "Total"])
    assert len(column(tmp_path, [1, 2, 4, 8], beside=["partial"] * 3 + ["total"])) == 4


FRAME = pd.DataFrame(
    {
        "dose": [1.204, 987.0, np.nan],
        "small": np.float32([0.1, 1e-7, 3e20]),
        "count": pd.array([1, None, 3], "Int64"),
        "ill": [True, False, True],
        "pain": pd.Categorical(["dull", "sharp", None]),
    }
)


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_typed_files_give_the_values_of_their_frame(tmp_path, name):
    frame = FRAME.assign(seen=pd.Timestamp("2020-01-31"))
    if name.endswith("xlsx"):
        frame.to_excel(tmp_path / name, startrow=2, startcol=1)
    else:
        frame.assign(notes=[[1], [], [2]]).to_parquet(tmp_path / name)
    found = read_table(
        tmp_path / name, [*FRAME], categories={"pain": ["dull", "sharp"]}, missing=[*FRAME]
    )
    expected = FRAME.assign(pain=FRAME["pain"].cat.codes.replace(-1, np.nan))
    np.testing.assert_array_equal(found, expected.astype(np.float32))
    with pytest.raises(UserError, match=r"row [14]: 'seen' is '2020-01-31"):
        read_table(tmp_path / name, ["seen"])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(UserError, match="is damaged"):
        read_table(tmp_path / name, ["dose"])


def test_a_workbooks_sheet_is_found_by_its_columns_or_its_name(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Exported on Monday"])
    first = book.create_sheet("May")
    for row in (["x", "ward"], [1, 7], [2, None]):
        first.append(row)
    first.merge_cells("B2:B3")
    book.save(path := tmp_path / "t.xlsx")
    assert read_table(path, ["x", "ward"]).tolist() == [[1, 7], [2, 7]]
    book.copy_worksheet(first)["A2"] = 5
    book.save(path)
    with pytest.raises(UserError, match="in the sheets 'May', 'May Copy'; give one as sheet"):
        read_table(path, ["x"])
    assert read_table(path, ["x"], sheet="may copy").tolist() == [[5], [2]]
