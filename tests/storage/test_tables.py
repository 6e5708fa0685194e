"""Tables as people save them."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse

from dimred_dask.errors import InputError
from dimred_dask.storage import appending
from dimred_dask.storage.importers import delimited
from dimred_dask.storage.importers.cells import number
from tests.support import cells, counts, fit, ingest, read, read_sparse, record

VALUES = np.round(np.random.default_rng(0).normal(0, 2000, (40, 3)), 2)
IDS, KINDS = [f"s{n:02}" for n in range(40)], ["cat", "dog, large"] * 20
HEADER = ["sample", "width", "height", "depth", "kind"]
ROWS = [[name, *row, kind] for name, row, kind in zip(IDS, VALUES.tolist(), KINDS, strict=True)]


def text(rows, separator=",", spell=str, **dialect):
    stream = io.StringIO()
    cells = ([spell(cell) if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(stream, delimiter=separator, **dialect).writerows(cells)
    return stream.getvalue()


def comma(value):
    return str(value).replace(".", ",")


CLEAN = text([HEADER, *ROWS])
SAVED = {
    "clean.csv": CLEAN.encode(),
    "TABLE.TSV.GZ": gzip.compress(text([HEADER, *ROWS], "\t").encode()),
    "unix.txt": text([HEADER, *ROWS], "|", lineterminator="\n").encode().rstrip(),
    "mac.csv": text([HEADER, *ROWS], lineterminator="\r").encode(),
    "german.csv": ("sep=;\n" + text([HEADER, *ROWS], ";", comma)).encode(),
    "quoted-commas.csv": text([HEADER, *ROWS], ",", comma).encode(),
    "thousands.csv": text([HEADER, *ROWS], ",", "{:,}".format).encode(),
    "dotted.csv": text(
        [HEADER, *ROWS], ";", lambda v: f"{v:,}".translate({44: 46, 46: 44})
    ).encode(),
    "titles.csv": text([["Survey, 2024"], ["Made on", 20240101], [], HEADER, *ROWS]).encode(),
    "padded-title.csv": text([["Survey", "", "", "", ""], [""] * 5, HEADER, *ROWS]).encode(),
    "empty-rows.csv": text([HEADER, [], *ROWS[:9], [""] * 5, [" "], *ROWS[9:], [""] * 5]).encode(),
    "margins.csv": text([["", *row, ""] for row in (HEADER, *ROWS)]).encode(),
    "spaces.csv": text([HEADER, *ROWS], "\0", quoting=csv.QUOTE_ALL).replace("\0", ", ").encode(),
    "columns.txt": text([HEADER, *ROWS], " ").replace(" ", "   ").replace(",   l", ", l").encode(),
    "totals.csv": text(
        [HEADER, *ROWS, [], ["Total", *VALUES.sum(axis=0).round(2).tolist(), ""]]
    ).encode(),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "unicode.txt": text([HEADER, *ROWS], "\t").encode("utf-16"),
    "no-bom.csv": CLEAN.encode("utf-16-le"),
}


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def assert_is_the_table(out):
    result = xarray.open_zarr(out)
    np.testing.assert_array_equal(result["X"], VALUES)
    found = [result[name].values.tolist() for name in ("row_ids", "labels", "feature_names")]
    assert found == [IDS, KINDS, HEADER[1:4]]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_arrays(tmp_path, out, name, monkeypatch):
    monkeypatch.setattr(appending, "CHUNK_BYTES", 200)
    ingest(saved(tmp_path, SAVED[name], name), out, labels="Kind")
    assert_is_the_table(out)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Größe", "température", "señal"]),
        ("cp1252", ["café", "b", "c"]),
        ("cp1252", ["µm", "a", "b"]),
        ("cp1251", ["Москва", "b", "c"]),
        ("utf-32", ["Größe", "b", "c"]),
        ("gbk", ["花萼长度", "花萼宽度", "花瓣长度"]),
        ("big5", ["花萼長度", "花萼寬度", "花瓣長度"]),
        ("utf-8", ["Größe", "👨\u200d🔧 ✅", "µm"]),
    ],
)
def test_encodings(tmp_path, out, encoding, names, monkeypatch):
    monkeypatch.setattr(delimited, "HEAD_BYTES", 400)
    ingest(saved(tmp_path, text([names, *VALUES.tolist()]).encode(encoding)), out)
    np.testing.assert_array_equal(read(out, "X"), VALUES)
    assert read(out, "feature_names").tolist() == names


@pytest.mark.parametrize(
    ("content", "names", "ids"),
    [
        (pd.DataFrame(VALUES).to_csv(), ["0", "1", "2"], list(map(str, range(40)))),
        (pd.DataFrame(VALUES).to_csv(index=False), ["0", "1", "2"], None),
        (text(VALUES.tolist()), None, None),
        ("# a b c\n" + text(VALUES.tolist(), " "), None, None),
        (text([list("abc"), *(row[:4] for row in ROWS)], "\t"), list("abc"), IDS),
        (text(row[:4] for row in ROWS), None, IDS),
        (
            text([["ID", *"abc"], *([f"{n:03}", *row] for n, row in enumerate(VALUES.tolist()))]),
            list("abc"),
            [f"{n:03}" for n in range(40)],
        ),
        (
            text([["Unnamed: 0", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
            HEADER[1:4],
            IDS,
        ),
    ],
    ids=["pandas", "numbered", "bare", "numpy", "R", "no header", "id", "index and id"],
)
def test_identifiers_never_become_features(tmp_path, out, content, names, ids):
    members = ingest(saved(tmp_path, content), out)["members"]
    np.testing.assert_array_equal(read(out, "X"), VALUES)
    if names or not content.startswith("#"):
        assert (
            read(out, "feature_names").tolist() if "feature_names" in members else None
        ) == names
    assert (read(out, "row_ids").tolist() if "row_ids" in members else None) == ids


@pytest.mark.parametrize(
    ("content", "names", "first"),
    [
        ("name,age\nPatient 0,18\nPatient 1,25\nPatient 2,31\n", ["age"], [18]),
        ("date,sales\n1 Jan 2024,0\n2 Jan 2024,43\n3 Jan 2024,7\n", ["sales"], [0]),
        ("name;a;b\nSmith, 1999, 12;1;2\nLee, 2001, 3;5;4\nWu, 1987, 9;7;7\n", ["a", "b"], [1, 2]),
        ("a b\n1,5 2,5\n3,5 1,0\n", ["a", "b"], [1.5, 2.5]),
        ("land,2019,2020,2021\nFR,5,3,8\nDE,2,9,4\n", ["2019", "2020", "2021"], [5, 3, 8]),
        ("sample,400.1,402.3\nA,.5,.3\nB,.2,.9\n", ["400.1", "402.3"], [0.5, 0.3]),
        (",,a,b\n0,1,0.6,0.2\n0,2,0.1,0.4\n1,1,0.3,0.3\n", ["a", "b"], [0.6, 0.2]),
        ("# x y z\n1.5 2 1\n3 1.5 7\n", ["x", "y", "z"], [1.5, 2, 1]),
        ("a,b\n1,2\n3,5\nSource: a survey\n", ["a", "b"], [1, 2]),
        ("subject_id,code,a\n7,001,4\n7,002,5\n9,003,6\n", ["a"], [4]),
        ("a,b,note\n" + "1,2,\n" * 600 + "3,4,odd\n", ["a", "b"], [1, 2]),
        ("name,T (°C)\nJosé,£0.50\nAnn,£2\n".encode("cp1252"), ["T (°C)"], [0.5]),
        ("序号,温度\n1,20.5\n2,21\n3,19\n".encode("gbk"), ["温度"], [20.5]),
    ],
    ids=range(13),
)
def test_small_tables_that_invite_a_misreading(tmp_path, out, content, names, first):
    ingest(saved(tmp_path, content), out)
    assert (read(out, "feature_names").tolist(), read(out, "X")[0].tolist()) == (names, first)
    assert np.isfinite(read(out, "X")).all()


def test_a_near_tie_between_encodings_is_not_guessed(tmp_path, out):
    file = saved(tmp_path, ("x,y,label\n" + "1,2,città\n3,5,other\n" * 9).encode("cp1252"))
    with pytest.raises(InputError, match="could be Windows-1252 or Windows-1251 text"):
        ingest(file, out)
    ingest(file, out, encoding="Windows-1252")
    assert read(out, "labels")[0] == "città"


def test_other_text_stays_at_hand_and_labels_keep_their_type(tmp_path, out):
    rows = [[*row, n % 3, n % 2 == 0] for n, row in enumerate(ROWS)]
    rows[4][1], rows[5][1:4] = "NA", ["", "", ""]
    outcome = ingest(saved(tmp_path, text([[*HEADER[:4], "../kind", "Label", "ok"], *rows])), out)
    assert read(out, "labels").dtype == np.int64 and outcome["metrics"]["missing_values"] == 4
    assert read(out, "X")[:, 3].tolist() == [1, 0] * 20 and read(out, "obs/kind").tolist() == KINDS
    assert (
        fit("lda", out, tmp_path / "lda", labels="kind", missing="skip")["metrics"]["classes"] == 2
    )


@pytest.mark.parametrize("at", [0, 3, 2900])
def test_a_stray_word_is_told_with_its_line(tmp_path, out, at, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    rows = [list(row) for row in ROWS * 75]
    rows[at][2] = "tall"
    with pytest.raises(InputError, match=f"line {at + 4}: 'tall' in column 'height'"):
        ingest(saved(tmp_path, text([["Title"], [], HEADER, *rows])), out)
    assert not out.exists()


def test_the_careful_reader_takes_over_without_losing_a_row(tmp_path, out, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    values = np.arange(18_000.0).reshape(-1, 3) / 8
    rows = values.tolist()
    rows[5000:5001], values[5000] = [["", "", ""], ["NaN"] * 3, []], np.nan
    ingest(saved(tmp_path, text([list("abc"), *rows])), out)
    np.testing.assert_array_equal(read(out, "X"), values)


@pytest.mark.parametrize(
    ("content", "message", "option", "expected"),
    [
        (
            "a;b\n1,234;5\n2,500;6\n",
            "decimals or thousands",
            {"decimal": ","},
            [[1.234, 5], [2.5, 6]],
        ),
        ("width\n1,5\n2,25\n", "two columns, or one", {"decimal": ","}, [[1.5], [2.25]]),
        ("k,b\n1,2\nA7,3\n8,4\n", "line 3: 'A7'.*--row-ids", {"row_ids": "k"}, [[2], [3], [4]]),
        (
            "a,b,c\ncm,cm,kg\n1,2,4\n5,4,3\n",
            "line 2: 'cm'",
            {"skip_rows": 1},
            [[1, 2, 4], [5, 4, 3]],
        ),
    ],
)
def test_what_is_unclear_is_asked(tmp_path, out, content, message, option, expected):
    with pytest.raises(InputError, match=message):
        ingest(saved(tmp_path, content), out)
    ingest(tmp_path / "table.csv", out, **option)
    assert read(out, "X").tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "s40,1\n", "5 columns, but line 42 has only 2"),
        (CLEAN + "s40,1,2,3,cat,4\n", "line 42 has '4' outside them"),
        ("a,b\n1,x\n" + "2,3\n" * 9, "line 2: 'x' in column 'b'"),
        ("a;b\nA;1.234\nB;12.500\nC;999\n", "decimals or thousands"),
        ("a,b\n" + "1,-\n" * 9 + "2,3\n", "line 2: '-'"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
        ("\n\n", "no rows"),
        (gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
    ],
    ids=range(8),
)
def test_broken_tables(tmp_path, out, content, message):
    with pytest.raises(InputError, match=message):
        ingest(saved(tmp_path, content), out)


@given(st.floats(allow_nan=False))
def test_numbers_are_read_exactly(value):
    assert (
        number(repr(value), ".") == number(comma(value), ",") == number(f"{value:,}", ".") == value
    )


def test_a_workbook(tmp_path, out):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the survey"])
    sheet = book.create_sheet("数据")
    for row in (["Survey"], [], HEADER, *ROWS[:5], [], *ROWS[5:]):
        sheet.append([None, *row])
    sheet["C4"] = str(sheet["C4"].value)  # a number stored as text
    book.save(tmp_path / "BOOK.XLSX")
    ingest(tmp_path / "BOOK.XLSX", out, labels="kind")
    assert_is_the_table(out)
    book.copy_worksheet(sheet)["D20"] = "#DIV/0!"
    book.save(tmp_path / "two.xlsx")
    with pytest.raises(InputError, match=r"several tables.*数据, 数据 Copy"):
        ingest(tmp_path / "two.xlsx", tmp_path / "none")
    with pytest.raises(InputError, match="row 20: '#DIV/0!'"):
        ingest(tmp_path / "two.xlsx", tmp_path / "none", array="数据 Copy")


@pytest.mark.parametrize("given", ["parts", "parts/*.PARQUET"])
def test_parquet_columns_in_many_files(tmp_path, out, given):
    frame = pd.DataFrame(ROWS, columns=HEADER).astype({"kind": "category"}).set_index("sample")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for part in range(14):
        columns = frame.columns[:: -1 if part == 3 else 1]
        frame[columns][3 * part : 3 * part + 3].to_parquet(tmp_path / f"parts/part-{part}.PARQUET")
    ingest(tmp_path / given, out, labels="kind")
    assert_is_the_table(out)


def test_a_parquet_list_column(tmp_path, out):
    vectors = [*VALUES.astype("f4")[:39], None]
    table = pa.table(
        {"doc_id": range(40), "vector": vectors, "stars": [1.5] * 40, "label": [0, 1] * 20}
    )
    pq.write_table(table, tmp_path / "one.parquet", row_group_size=7)
    ingest(tmp_path / "one.parquet", out)
    assert read(out, "X").dtype == "f4" and read(out, "labels").tolist() == [0, 1] * 20
    np.testing.assert_array_equal(read(out, "X"), np.r_[VALUES.astype("f4")[:39], [[np.nan] * 3]])
    assert read(out, "row_ids")[7] == "7" and read(out, "obs/stars")[0] == 1.5
    pq.write_table(pa.table({"vector": [[1.0, 2.0], [3.0]]}), tmp_path / "ragged.parquet")
    with pytest.raises(InputError, match="differ in length"):
        ingest(tmp_path / "ragged.parquet", tmp_path / "none")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, out, save):
    save(
        tmp_path / "a.npz",
        rows=np.asfortranarray(VALUES),
        y=KINDS,
        row_ids=IDS,
        feature_names=HEADER[1:4],
    )
    ingest(tmp_path / "a.npz", out)
    assert_is_the_table(out)
    save(tmp_path / "b.npz", x_train=VALUES, x_test=VALUES[:5], y_test=KINDS[:5])
    with pytest.raises(InputError, match="--array: x_train, x_test"):
        ingest(tmp_path / "b.npz", tmp_path / "test")
    ingest(tmp_path / "b.npz", tmp_path / "test", array="x_test", labels="y_test")
    assert read(tmp_path / "test", "labels").tolist() == KINDS[:5]
    values = counts(50, 9, 0.2).tocsc()
    sparse.save_npz(tmp_path / "c.npz", values)
    ingest(tmp_path / "c.npz", tmp_path / "sparse")
    assert (read_sparse(tmp_path / "sparse", "X") != values).nnz == 0


@pytest.mark.parametrize("form", [None, sparse.csr_matrix, sparse.csc_matrix])
def test_h5ad(tmp_path, out, form):
    data = cells(form=form)
    data.write_h5ad(tmp_path / "cells.h5ad", compression="gzip")
    ingest(tmp_path / "cells.h5ad", out, labels="kind", array="layers/doubled")
    found = read(out, "X") if form is None else read_sparse(out, "X").toarray()
    np.testing.assert_array_equal(found, 2 * cells(form=None).X)
    assert read(out, "labels").tolist() == data.obs["kind"].astype(object).fillna("").tolist()
    np.testing.assert_array_equal(
        read(out, "obs/age"), data.obs["age"].to_numpy("f8", na_value=np.nan)
    )
    fit("lda", out, tmp_path / "lda", labels="batch")
    assert read(tmp_path / "lda", "row_ids").tolist() == data.obs_names.tolist()
    assert read(tmp_path / "lda", "model/feature_names").tolist() == data.var_names.tolist()


def test_images_by_class(tmp_path, out):
    pixels, folder = (
        np.random.default_rng(0).integers(256, size=(3, 4, 6, 3), dtype="u1"),
        tmp_path / "pets",
    )
    pixels[1] = pixels[1, :, :, :1]
    images = {"cat/a.png": pixels[0], "cat/deep/B.PNG": pixels[1, :, :, 0], "狗/c.tif": pixels[2]}
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    for name in ("cat/Thumbs.db", "cat/._a.png", "README.txt"):
        (folder / name).write_text("no image")
    ingest(folder, out)
    np.testing.assert_array_equal(read(out, "X"), pixels)
    assert read(out, "labels").tolist() == ["cat", "cat", "狗"] and read(
        out, "row_ids"
    ).tolist() == list(images)
    Image.new("RGB", (9, 9), "red").save(folder / "cat/z.jpg")
    with pytest.raises(InputError, match=r"z\.jpg is 9x9.*--image-size"):
        ingest(folder, tmp_path / "small")
    ingest(folder, tmp_path / "small", image_size="3x2")
    assert record(tmp_path / "small")["input"]["row_shape"] == [2, 3, 3]
