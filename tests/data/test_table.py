import pytest
from sources import load_source

from capsulate.data import DataOptions
from capsulate.errors import CapsulateError


@pytest.fixture
def load(root, write):
    write("img/1.png", "img/2.png", "img/3.png", "img/4.png")

    def load(text, encoding="utf-8", **options):
        (root / "labels.CSV").write_bytes(text.format(root=root).encode(encoding))
        return load_source(root / "labels.CSV", DataOptions(**{"val_fraction": 0} | options))

    return load


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/1.png,5\nimg/2.png,thé\n",
        "\ufeffFile Name;CLASS\r\nimg\\1.png;5\r\nimg\\2.png;thé",
        "label\tnote\timage\nthé\ta, b\t./img/2.png\n5.0\t\timg/1.png\n",
        "sep=;\nPhotos, June;;\n;;\npath;label;\n\nimg/1.png ; 5;\n;;\nimg/2.png;the\u0301;\n",
        ',path,label\r0,"img/1.png", "5"\r1,img/2.png,thé\r,path,label\r1,img/2.png,thé\r',
        "img/1.png,5\nimg/2.png,thé\n",
        "species|photo\n5|img/1.png\nthé|img/2.png\n",
        "path,label\n1.png,5.000e+00\n2.png,thé\n",
        "path,label\n{root}/img/1.png,5\n{root}/img/2.png,thé\n",
    ],
)
def test_tables_as_people_save_them_give_one_result(load, text):
    dataset = load(text)
    assert (dataset.name, dataset.classes, dataset.skipped) == ("labels", ("5", "thé"), ())
    assert dataset.train.images[:, 0, 0, 0].tolist() == [1, 2]
    assert dataset.train.labels.tolist() == [0, 1]


def test_awkward_labels_stay_text(load):
    dataset = load('path,label\nimg/1.png,"a, [b]"\nimg/2.png,=1+1\nimg/3.png,\'=1+1\nimg/4.png,007\n')
    assert dataset.classes == ("007", "=1+1", "a, [b]")


def test_a_split_column(load):
    dataset = load("path,label,Split\nimg/1.png,a,Train\nimg/2.png,b,training\nimg/3.png,b,TEST\n")
    assert (dataset.test.names, dataset.test.labels.tolist()) == (("img/3.png",), [1])


def test_rows_without_an_image_or_a_label_are_named(load, root, capsys):
    dataset = load("path,label\nimg/1.png,a\nimg/2.png,b\nimg/3.png,\nimg/4.png,#N/A\nimg/9.png,a\n,b\n")
    assert dataset.train.names == ("img/1.png", "img/2.png")
    warnings = capsys.readouterr().err
    for text in ("3.png: line 4 gives no label", "4.png: line 5", "line 7 gives no path", "9.png: there is no such"):
        assert text in warnings


def test_labels_that_differ_only_in_case_are_pointed_out(load, capsys):
    assert load("path,label\nimg/1.png,Cat\nimg/2.png,cat\n").classes == ("Cat", "cat")
    assert "'Cat' and 'cat' count as two classes" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(4))
def test_a_column_keeps_patients_together(load, seed):
    text = "path,label,Patient ID\nimg/1.png,a,Ann\nimg/2.png,a,7\nimg/3.png,b,ann\nimg/4.png,b,7.0\n"
    names = load(text, group="patient_id", val_fraction=0.5, seed=seed).val.names
    assert names in (("img/1.png", "img/3.png"), ("img/2.png", "img/4.png"))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "no header"),
        ("a,b,c\nimg/1.png,x,y\n", {}, "Its columns are a, b, c"),
        ("path,split\nimg/1.png,train\nimg/2.png,test\n", {}, "a split, but no label"),
        ("path,label\n", {}, "no row"),
        ("path,label,label\nimg/1.png,a,b\n", {}, "two columns named label"),
        ("path,label\nimg/1.png,a,b\n", {}, "line 2 has more cells"),
        ("path,label\nimg/1.png,a\nimg/1.png,b\n", {}, "line 3 lists img/1.png again"),
        ('path,label\nimg/1.png,"a\nimg/2.png,b\n', {}, "line 2 opens a quote"),
        ("path,label,split\nimg/1.png,a,holdout\n", {}, "line 2 has the split 'holdout'"),
        ("path,label\nelsewhere/9.png,a\n", {}, "elsewhere/9.png, do not exist"),
        ("path,label\nimg/1.png,thé\n", {"encoding": "cp1252"}, "UTF-8"),
        ("path,label\nimg/1.png,a\n", {"encoding": "utf-16"}, "UTF-8"),
        ("path,label,who\nimg/1.png,a,\n", {"group": "who"}, "line 2 has nothing in the column who"),
        ("path,label\nimg/1.png,a\n", {"group": "who"}, "names no column"),
    ],
)
def test_unusable_tables_name_their_cause(load, text, options, cause):
    with pytest.raises(CapsulateError, match=cause):
        load(text, **options)
