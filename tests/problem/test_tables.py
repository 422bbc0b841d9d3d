import gzip
import json
import random
import re
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from helpers import make_sweep, predict
from sgdsweep import InputError
from sgdsweep.problem.sources import load_source
from sgdsweep.problem.spectra import Dataset, FileSpectrum

CASES = Path(__file__).with_name("tables")  # made-up files, each with its right eigenvalues
CLEAN = "a,b,y\n1.5,2,3\n4,-0.25,6\n7,8,9.5\n"
VALUES = np.array([[1.5, 2, 3], [4, -0.25, 6], [7, 8, 9.5]])


def load_table(**spectrum):
    spectrum = (FileSpectrum if spectrum.pop("kind", "") == "file" else Dataset).model_validate(
        spectrum
    )
    return load_source(spectrum, keep_rows=True)


@pytest.fixture
def read(tmp_path):
    def read(text, **keys):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return load_table(path=tmp_path / "table.csv", **keys)

    return read


def load_with_offered_keys(**keys):
    """Paste the first key that each message names."""
    for _ in range(6):
        try:
            return load_table(**keys)
        except InputError as error:
            keys |= tomllib.loads(re.search(r'\w+ = (\[.*?\]|".*?"|true|\d+)', str(error))[0])
    raise AssertionError(keys)


@pytest.mark.parametrize(
    ("name", "case"), json.loads((CASES / "expected.json").read_text()).items()
)
def test_sample_files_give_expected_eigenvalues(name, case):
    keys = {key: value for key, value in case.items() if key != "eigenvalues"}
    assert_allclose(
        load_with_offered_keys(path=CASES / name, **keys).eigenvalues,
        case["eigenvalues"],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        "Measurements of 2026,,\n\n" + CLEAN.replace("\n", "\n\n"),
        "# " + CLEAN,
        '"","a","b","y"\n"r1",1.5,2,3\n"r2",4,-0.25,6\n"r3",7,8,9.5\n',
        '"a" "b" "y"\n"1" 1.5 2 3\n"2" 4 -0.25 6\n"3" 7 8 9.5\n',
        "a b y\n1 1.5 2 3\n2 4 -0.25 6\n3 7 8 9.5\n",
    ],
)
def test_text_layouts_give_the_same_table(read, text):
    assert read(text, target="y") == load_table(data=VALUES, target=2)


@pytest.mark.parametrize("ending", ["csv.gz", "csv.bz2", "csv.xz", "zip", "parquet", "xlsx", "npz"])
def test_every_format_gives_the_same_bits(tmp_path, ending):
    values = np.random.default_rng(0).normal(size=(20, 3)).round(12 if ending == "xlsx" else 20)
    frame, path = pd.DataFrame(values, columns=list("aby")), tmp_path / f"t.{ending}"
    writers = {"parquet": frame.to_parquet, "xlsx": frame.to_excel}
    writers["npz"] = lambda path: np.savez(path, X=values[:, :2], y=values[:, 2])
    writers.get(ending, frame.to_csv)(path)
    assert load_table(path=path, target="y") == load_table(data=frame, target="y")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-0.25", "oops"), r"row 3, column 2 \('b'\) holds 'oops'"),
        (CLEAN.replace("-0.25", ""), r"row 3, column 2 \('b'\) is empty.*missing = \"drop\""),
        (CLEAN.replace("-0.25", "nan"), "row 3, column 2"),
        (CLEAN.replace("-0.25", "inf"), "row 3, column 2"),
        (CLEAN.replace("1.5", "oops"), "row 2, column 1"),
        (CLEAN.replace(",6", ",6,1"), "row 3 has 4 cells"),
        (CLEAN.replace(",3", ",3,1,1,1"), "row 2 has 6 cells"),
        ("a;b\n1,234;2\n3;4\n", "thousands"),
        ("0,5\n0,25\n", "decimal mark"),
        ("#DIV/0!\n1.5\n2.5\n", "row 1, column 1 holds '#DIV/0!'"),
        ("n/a\n1.5\n2.5\n", "row 1, column 1 is empty or marked as missing"),
        ("eigenvalue\nabout 2.5\n1.5\n1\n0.5\n", "row 2, column 1 .* holds 'about 2.5'"),
        ("eigenvalue\nabout 2.5\n1.5\n", "row 2 has 2 cells"),
        ("a,b,y\n1.5,2,3\n4,(0.5),6\n7,8,9.5\n", r"holds '\(0.5\)'"),
        ("a,b,y\n1.5,2,3,,5\n4,-0.25,6\n7,8,9.5\n", "row 2 has 5 cells"),
        ("x,n\n.5,.3\n(.7),.1\n(.1),.2\n", r"hold categories, such as '\(.7\)'"),
        ("a,b\n", "no row is mostly numbers"),
        ("", "no numbers"),
        ("x,n\n.5,3\n.7,1\n.1,2\n", r'\["n"\] may only count or name the rows'),
        ("year,x\n1990,.5\n1995,.7\n2003,.1\n", r'keep = \["year"\]'),
        ("s,t,u,x\na,b,c,.5\nd,e,f,.7\ng,h,i,.1\n", r'drop = \["s", "t", "u"\]'),
    ],
)
def test_errors_give_row_and_column(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_categories_are_consistent_across_parser_chunks(read):
    """pandas reads it in pieces, and would take "01" for a number in the first."""
    text = "x,kind\n" + "0.5,01\n1.5,02\n" * 140_000 + "2.5,01\n3.5,other\n"
    assert "4 feature columns" in read(text, one_hot="kind").description


def test_dataset_keys_select_and_encode_columns(read):
    text = "id,x,kind,ok,y\n1,.5,none,True,1\n2,1.5,-,FALSE,2\n3,NA,u,true,0\n4,4.5,w,false,7\n"
    result = read(text, target="y", drop="id", one_hot="kind", missing="drop", standardize=True)
    table = np.array([[0.5, 1, 1, 0, 0], [1.5, 0, 0, 1, 0], [4.5, 0, 0, 0, 1]])
    assert_allclose(result.eigenvalues, np.linalg.eigvalsh(np.corrcoef(table.T))[::-1], atol=1e-12)
    assert result.description == (
        "3 rows (lines 2 to 5, below a header), 5 feature columns, target 'y', "
        'dropped the columns ["id"], '
        "dropped 1 rows with missing values"
    )
    assert (
        read(text, columns=["id"]).eigenvalues
        == read(text, keep=0, drop=[1, 2, 3, 4]).eigenvalues
        == 1.25
    )


def test_file_keys_select_eigenvalue_and_signal_columns(read):
    assert read("Layer 3\n\n2.5\n1\n", kind="file").eigenvalues.tolist() == [2.5, 1]
    assert read("PC,eigenvalue\n1,4.5\n2,2.5\n3,1.5\n", kind="file").signal is None
    result = read("n,v,c\n1,1.5,7\n2,2.5,8\n", kind="file", column="v", signal_column=-1)
    assert (result.eigenvalues.tolist(), result.signal.tolist()) == ([2.5, 1.5], [8, 7])
    assert make_sweep(
        spectrum={"kind": "file", "path": CASES / "covariance.npy"}, d=["all", 2]
    ).axes["d"] == [2, 3]


def test_ambiguous_or_damaged_containers_are_refused(tmp_path):
    np.savez(tmp_path / "two.npz", first=[1.5], second=[2.5])
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for name, value in ("first", 1.5), ("second", 2.5):
            pd.DataFrame({"eigenvalue": [value]}).to_excel(
                book, sheet_name=name, index=False, startrow=2, startcol=1
            )
    for name, key in ("two.npz", "array"), ("two.xlsx", "sheet"):
        with pytest.raises(InputError, match=f'{key} = "first" or {key} = "second"'):
            load_table(kind="file", path=tmp_path / name)
        assert load_table(kind="file", path=tmp_path / name, **{key: "second"}).eigenvalues == 2.5
    for name in "t.mat", "t.pkl.gz", "t.parquet", "t.xlsx", "t.zip", "t.npz":
        (tmp_path / name).write_bytes(gzip.compress(b"1"))
        with pytest.raises(InputError, match=name.split(".")[1]):
            load_table(path=tmp_path / name)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with zipfile.ZipFile(tmp_path / "objects.npz", "w") as archive:
        archive.write(tmp_path / "objects.npy", "objects.npy")
    for name in "objects.npy", "objects.npz":
        with pytest.raises(InputError, match="allow_pickle=False"):
            load_table(path=tmp_path / name)


def format_table_randomly(table, generator):
    """In one of the ways that people save a table with the columns a, b, c and y."""
    separator = generator.choice([",", ";", "\t", " ", "|", "   "])
    marks = generator.choice([".", ".,"] + [",", ",."] * (separator != ","))
    quote = '"' * (separator == "," and "," in marks)

    def format_field(value):
        text = f"{value:,.2f}" if marks[1:] else f"{value:.2f}"
        return quote + (text.translate({44: ".", 46: ","}) if marks[0] == "," else text) + quote

    rows = [list("abcy"), *([*map(format_field, row)] for row in table)]
    if generator.random() < 0.3:
        rows.append([*map(format_field, table.sum(axis=0))])
    if generator.random() < 0.3:
        rows.insert(1, ["mm", "kg", "s", "N"])
    if name := generator.choice(["", "", "id", "site"]):
        labels = [
            str(generator.randrange(10**6)) if name == "id" else f"s{i}" for i in range(len(rows))
        ]
        rows = [[label, *row] for label, row in zip([name, *labels[1:]], rows, strict=True)]
    lines = list(map(separator.join, rows))
    lines[:0] = generator.choice([[], ["Survey of 2026", ""], ["# made by hand"]])
    lines += generator.choice([[], [""], ["", "Measured twice"], ["# the end"]])
    if generator.random() < 0.3:
        lines.insert(-3, "")
    return generator.choice(["", "\ufeff"]) + generator.choice(["\n", "\r\n"]).join(lines)


@pytest.mark.parametrize("case", range(300))
@pytest.mark.long
def test_random_layouts_are_read_correctly_with_offered_keys(tmp_path, case):
    table = (np.random.default_rng(case).normal(1, 0.5, (15, 4)) * [1, 30, 2000, 5]).round(2)
    (tmp_path / "t.csv").write_bytes(format_table_randomly(table, random.Random(case)).encode())
    assert load_with_offered_keys(path=tmp_path / "t.csv", target="y") == load_table(
        data=table, target=3
    )


ROWS = "".join(
    f"{a},{b},{y}\n" for a, b, y in np.random.default_rng(1).normal(size=(9, 3)).round(2)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2020,2021,2022\n" + ROWS, "header = true"),
        ("a,b,y\n" + ROWS + "90,80,70\n", "skip_footer = 1 leaves it out, and keep_ends = true"),
        ("a,b,y\n90,80,70\n" + ROWS, r"skip_rows = \[1\]"),
        ("0\n2.5\n1.5\n", "header = true"),
        ("0,1\n2.5,.1\n1.5,.7\n", "header = true"),
        ("a,UserId,y\n" + ROWS, r'drop = \["UserId"\]'),
        ("a b y\n1.5 2 3\n4 6\n7 8 9\n1 0 1\n", r"skip_rows = \[2\]"),
        ("a;b\n1.200;2\n3;4\n", 'thousands = "." means the first, and decimal = "."'),
        ("a,b\n.5,2\n2020_01,9\n.1,3\n.7,1\n", "not a finite number"),
    ],
)
def test_ambiguous_rows_and_columns_offer_a_key(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_row_of_units_is_not_mistaken_for_currency(read):
    with pytest.raises(InputError, match=r"skip_rows = \[1\]"):
        read("a,b,y\nmm,%,$\n" + ROWS, target="y")


def test_categories_and_labels_are_text(read):
    text = "code,x,sick\n1.1,.5,yes\n1.10,2,no\n01,4,no\n1,3,yes\n"
    result = read(text, one_hot="code", target="sick")
    assert (result.eigenvalues.size, result.rows.targets.tolist()) == (5, [0.5, -0.5, -0.5, 0.5])
    assert read(text, one_hot="code", target="sick", positive="no").rows.targets[0] == -0.5


def test_arff_libsvm_and_parquet_directories_give_the_same_table(tmp_path):
    head = "@relation r\n" + "".join(f"@attribute {name} numeric\n" for name in "aby") + "@data"
    (tmp_path / "t.arff").write_text(CLEAN.replace("a,b,y", head))
    (tmp_path / "t.txt").write_text("".join(f"{y} 1:{a} 2:{b}\n" for a, b, y in VALUES))
    (tmp_path / "parts").mkdir()
    for name, part in ("0", VALUES[:2]), ("1", VALUES[2:]):
        pd.DataFrame({"x": list(part[:, :2]), "y": part[:, 2]}).to_parquet(
            tmp_path / "parts" / name
        )
    for name, target in ("t.arff", "y"), ("t.txt", 0), ("parts", "y"):
        assert load_table(path=tmp_path / name, target=target) == load_table(data=VALUES, target=2)


MATRIX = np.random.default_rng(2).normal(size=(12, 3)).round(2)  # the columns y, a and b
LIBSVM = "".join(f"{y} 1:{a} 2:{b}\n" for y, a, b in MATRIX)
SPACED = "".join(f"{y} {a} {b}\n" for y, a, b in MATRIX)
COMMAS = SPACED.replace(" ", ",")
ARFF = "@relation r\n@attribute y real\n@attribute a integer\n@attribute b numeric [0, 1]\n"


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("0,1,2\n" + COMMAS, {}),
        ("# written by a script\n#\n" + LIBSVM, {}),
        (LIBSVM.replace(" ", "\t"), {}),
        (LIBSVM.replace(" 1:", " qid:7 1:").replace("\n", " # a note\n"), {}),
        (LIBSVM.replace(" 1:", " 0:").replace(" 2:", " 1:"), {}),
        (ARFF + "@data\n" + COMMAS, {}),
        (ARFF + "@data\n" + "".join(f"{{0 {y},1 {a},2 {b}}}\n" for y, a, b in MATRIX), {}),
        (ARFF + "@attribute s string\n@data\n" + COMMAS.replace("\n", ",'é, x'\n"), {"drop": "s"}),
        (ARFF + "@attribute s {'P ', Q}\n@data\n" + COMMAS.replace("\n", ",P\n"), {"drop": "s"}),
        (ARFF + "@attribute s date\n@data\n" + COMMAS.replace("\n", ",2020-01-01\n"), {"drop": 3}),
        ("The value of y was written down by hand\n\ny a b\n" + SPACED, {"target": "y"}),
        ("Survey,,\nsee,the,back\n,,page\ny,a,b\n" + COMMAS, {"target": "y"}),
    ],
)
def test_ordinary_files_are_read_without_further_keys(read, text, keys):
    assert read(text, **{"target": 0} | keys) == load_table(data=MATRIX, target=0)


def test_libsvm_row_without_features_is_zero(read):
    assert read("1\n" + LIBSVM, target=0) == load_table(
        data=np.vstack([[1, 0, 0], MATRIX]), target=0
    )


def test_summary_above_the_table_is_skipped_by_the_offered_key(tmp_path):
    summary = "A bench run\nSlope estimate 2.01 0.05\n12 readings were taken\nOffset 0.02\n\n"
    (tmp_path / "t.dat").write_text(summary + SPACED)
    assert load_with_offered_keys(path=tmp_path / "t.dat", target=0) == load_table(
        data=MATRIX, target=0
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ARFF + "@data\n1,500,0.2,0.3\n" + COMMAS, "line 6"),
        (
            ARFF + "@attribute zip {10001,60601}\n@data\n" + COMMAS.replace("\n", ",10001\n"),
            r'one_hot = \["zip"\]',
        ),
        ("y,a,b\n" + "".join(f"${line}\n" for line in COMMAS.replace("-", "").split()), r"\$ sign"),
    ],
)
def test_surplus_cells_numeric_categories_and_currency_are_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, target="y")


@pytest.mark.parametrize(
    "text",
    [
        "y,a\n.5,u\n.7,\n.1,\n.2,\n.3,\n",  # no feature would remain, or no rows
        "y,a\n.5,1.5\n.7,2.5\n.1,\n.2,\n.3,\n",  # missing = "drop" would delete most rows
        "y a\n.5 1.5\n.7 2.5\n.1 3 4\n.2\n.3 1 1 1\n.4 1 2 3 4\n",
    ],
)
def test_without_a_usable_key_the_first_lines_are_shown(read, text):
    with pytest.raises(InputError, match=r"first rows:\n +2: '\.5") as raised:
        read(text, target="y")
    assert " = " not in str(raised.value)


def test_parquet_categories_and_later_columns_are_not_lost(tmp_path):
    frame = pd.DataFrame(MATRIX, columns=list("yab"))
    frame.assign(zip=pd.Categorical([10001, 60601] * 6)).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r'one_hot = \["zip"\]'):
        load_table(path=tmp_path / "t.parquet", target="y")
    (tmp_path / "parts").mkdir()
    frame[:4].drop(columns="b").to_parquet(tmp_path / "parts/0.parquet", index=False)
    frame[4:].to_parquet(tmp_path / "parts/1.parquet", index=False)
    assert load_table(path=tmp_path / "parts", target="y", missing="drop") == load_table(
        data=MATRIX[4:], target=0
    )


def test_letter_case_of_two_labels_and_unicode_forms_of_a_category_are_merged(read):
    text = "x,town,y\n.5,B\u00e9rg,yes\n2,Be\u0301rg,no\n4,Dale,Yes\n"
    source = read(text, target="y", one_hot="town")
    assert (source.eigenvalues.size, source.rows.class_indices.tolist()) == (3, [1, 0, 1])


@pytest.mark.parametrize("spelling", ["BERG", "Berg.", "\uff22erg"])
def test_similar_categories_are_separate_only_if_kept(read, spelling):
    text = f"x,town\n.5,Berg\n2,{spelling}\n4,Dale\n"
    with pytest.raises(InputError, match=r'similar categories .*keep = \["town"\]'):
        read(text, one_hot="town")
    assert read(text, one_hot="town", keep="town").eigenvalues.size == 4


@pytest.mark.parametrize("labels", [["b", "c", "a", "b"], [5, 7, 0, 5]])
def test_over_two_classes_keep_their_indices(labels):
    source = load_table(data=pd.DataFrame({"x": [0.5, 2, 4, 1], "y": labels}), target="y")
    assert (source.class_count, source.rows.class_indices.tolist()) == (3, [1, 2, 0, 1])


def test_fitted_signal_lists_the_classes_of_a_text_target():
    frame = pd.DataFrame({"x": [0.5, 2, 4], "y": ["b", "c", "a"]})
    with pytest.raises(InputError, match=r'positive: \["a", "b", "c"\]'):
        predict(spectrum={"kind": "dataset", "data": frame, "target": "y"}, signal="fitted", d=1)


def test_list_of_targets_is_a_matrix_and_no_target_is_a_feature():
    table = np.random.default_rng(3).normal(size=(30, 5))
    source, centred = load_table(data=table, target=[4, 0]), table - table.mean(axis=0)
    assert_allclose(source.rows.targets, centred[:, [4, 0]])
    expected = np.linalg.lstsq(centred[:, 1:4], centred[:, [4, 0]])[0]
    assert_allclose(source.vectors @ source.signal, expected)
    with pytest.raises(InputError, match="multi_output"):
        make_sweep(spectrum={"kind": "dataset", "data": table, "target": [4, 0]}, d=1)


def test_standardize_leaves_rounding_noise_at_zero():
    table = np.c_[MATRIX, [1.0, 1 - 2**-53] * 6]
    assert load_table(data=table, standardize=True).eigenvalues.sum() == pytest.approx(3)


TRAINING = pd.DataFrame(MATRIX, columns=list("abc")).assign(town=[1, 2, 3] * 4, y=[0, 1] * 6)


def load_pair(directory, training, test, **keys):
    for name, table in ("train", training), ("test", test):
        text = table if isinstance(table, str) else table.to_csv(index=False)
        (directory / name).write_text(text)
    keys |= {"path": directory / "train", "test_path": directory / "test"}
    return load_source(Dataset.model_validate(keys), keep_rows=True, seed=0)


@pytest.mark.parametrize(
    "test",
    [TRAINING.astype(float), TRAINING.iloc[:, ::-1], TRAINING.assign(note="unused")],
    ids=["other spelling of numbers", "other order", "further column"],
)
def test_test_table_is_read_with_the_training_schema(tmp_path, test):
    keys = {"target": "y", "one_hot": "town", "positive": 1}
    expected = load_pair(tmp_path, TRAINING, TRAINING, **keys)
    assert load_pair(tmp_path, TRAINING, test, **keys) == expected
    assert expected.held_out.class_indices.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"y": "high."}, r"row 2, column 5 \('y'\) holds 'high.'"), ({"town": 4}, "holds '4'")],
)
def test_unknown_label_or_category_in_the_test_table_is_refused(tmp_path, changes, message):
    training = TRAINING.assign(y=["low", "high"] * 6)
    with pytest.raises(InputError, match=f"the test table: .*{message}"):
        load_pair(tmp_path, training, training.assign(**changes), target="y", one_hot="town")


def test_libsvm_test_file_may_have_other_features(tmp_path):
    expected = load_pair(tmp_path, LIBSVM, "1 1:2 2:0\n0 1:3 2:0\n", target=0)
    assert load_pair(tmp_path, LIBSVM, "1 1:2\n0 1:3\n", target=0) == expected
    assert load_pair(tmp_path, LIBSVM, "1 1:2 5:1\n0 1:3\n", target=0) == expected
