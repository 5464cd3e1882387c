"""People's files, from the command line to the labels that are learnt."""

# ruff: noqa: F811 (the fixture is imported)

import bz2
import io
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from fastformer.models import BertForSequenceClassification
from tests.cli.training import FINETUNE, assert_refused, command, edit, labels, stored  # noqa: F401

LEARN = "finetune-bert --model start --out out --max-steps 60 --learning-rate 0.02"
PLAIN = "text,label\ngood cat,yes\nbad dog,no\ngood dog,yes\nbad cat,no\n"
TAGGED = "anna B-PER\nran O\n\nin O\nparis B-LOC\n"


def table(*cells):
    return "text,label\n" + "".join(f'a cat,"{cell}"\n' for cell in cells)


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def data(folder="out"):
    return stored(f"{folder}/run.json")["identity"]["data"]


def test_scores_are_a_regression(command):
    text = "sentence1,sentence2,label\ncat,cat,4.6\ncat,dog,0.2\nanna,paris,2\n"
    status, out, err = command(f"{LEARN} --train x.csv --valid x.csv", x_csv=text)
    assert status == 0
    assert "Regression, with scores from 0.2 to 4.6" in err
    assert json.loads(out) == pytest.approx({"valid_pearson": 100, "valid_spearman": 100}, abs=1)
    assert stored("out/config.json")["problem_type"] == "regression"
    scores = [float(line) for line in command("predict out x.csv --scores")[1].splitlines()]
    assert scores == pytest.approx([4.6, 0.2, 2], abs=0.2)


@pytest.mark.parametrize(
    ("cells", "options", "said"),
    [
        (["1e-1", "-2.5", "NaN", ""], "", "scores from -2.5 to 0.1"),
        (["4,6", "0,2", "3"], "--task regression", "scores from 0.2 to 4.6"),
        (["1", "2", "70"], "--task regression", "scores from 1 to 70"),
        (["1", "2", "70"], "", "3 labels: 1, 2, 70; if they are scores, pass --task regression"),
        (["0.5", "1.0"], "--task classification", "Classification, with 2 labels: 0.5, 1"),
        (["anger,fear", "fear,anger"], "", "Multi-label, with 2 labels: anger, fear"),
        (["a|b", "a", "b; c", ""], "", "Multi-label, with 3 labels: a, b, c"),
        (["['a', 'b, c']", "[]"], "", "Multi-label, with 2 labels: a, b, c"),
        (["[0, 1, 1]", "[1, 0, 0]"], "", "Multi-label, with 3 labels: 0, 1, 2"),
        (["8,20", "3"], "--task multi-label", "Multi-label, with 3 labels: 3, 8, 20"),
        (["Books, Art", "Books, Law"], "", "Books, Law; --task multi-label would split them"),
        (["1.000e+00", "0.000e+00", "1"], "", "Classification, with 2 labels: 0, 1"),
        (["caf\xe9", "cafe\u0301", "tea"], "", "2 labels: caf\xe9, tea"),
        (["+", "-"], "", "2 labels: +, -"),
        (["EU", "NA", "-1", "AS"], "--no-label -1", "3 labels: AS, EU, NA"),
        (["a", "a", "b", "b", "c"], "", "1 labels have only one row: 'c' (line 6)"),
    ],
)
def test_the_task_follows_from_the_labels(command, cells, options, said):
    status, _, err = command(f"{FINETUNE} --train x.csv {options}", x_csv=table(*cells))
    assert status == 0
    assert said in err


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (
            ["4,6", "0,2"],
            "",
            "line 2: the label '4,6' may be a score or several labels; pass --task",
        ),
        (["4.6", "0.2", "high"], "", "line 4: the label 'high' is not a plain number"),
        (["4.6", "1e999"], "", "line 3: the label '1e999' is not a plain number"),
        (["1,234", "17"], "--task regression", "'1,234' has a comma that may mark thousands"),
        (["[0.2, 0.8]", "[1, 0]"], "", "holds a fraction"),
        (["['a']", "['b'"], "", "line 3: the label \"['b'\" is not a list"),
        (["fear", "joy", "fear."], "", "line 4: the label 'fear.' differs only in form"),
        (["1", "0", "\uff11"], "", "differs only in form from '1' on line 2"),
        (["-", "NA"], "", "has no row with a label"),
    ],
)
def test_ambiguous_labels_are_named(command, cells, options, message):
    assert_refused(command(f"{FINETUNE} --train x.csv {options}", x_csv=table(*cells)), message)
    assert not Path("out").exists()


SETS = {"cat": ["anger", "fear"], "dog": ["fear"], "anna": [], "paris": ["anger"]}


def test_several_labels_are_learnt_and_predicted(command):
    text = json_lines(*({"text": text, "labels": names} for text, names in SETS.items()))
    _, out, _ = command(f"{LEARN} --train x.jsonl --valid x.jsonl", x_jsonl=text)
    assert json.loads(out) == {f"valid_{n}": 100 for n in ("micro_f1", "macro_f1", "accuracy")}
    assert command("predict out x.jsonl")[1] == "anger,fear\nfear\n\nanger\n"
    model = BertForSequenceClassification.from_pretrained("out")
    anger, fear = model(torch.tensor([[2, 7, 3]])).logits[0].sigmoid().tolist()
    assert command("predict out --scores", "cat")[1] == f"anger,fear\t{anger:.4f},{fear:.4f}\n"
    edit("out/config.json", problem_type=None)  # as in many models on the Hub
    assert command("predict out", "cat")[1] in ("anger\n", "fear\n")
    assert command("predict out --task multi-label", "cat")[1] == "anger,fear\n"
    assert_refused(command("predict out --task tagging", "cat"), "cannot do --task tagging")


def test_a_column_for_each_label(command):
    text = "text,anger,fear\ncat,1,1\ndog,0,1\nanna,0,0\nparis,1.0,FALSE\n"
    line = f"{LEARN} --train x.csv --label-column anger --label-column fear"
    assert_refused(command(line, x_csv=text + "a,2,0\n"), "line 6", "must be 0 or 1")
    assert command(line, x_csv=text)[0] == 0
    assert command("predict out x.csv")[1] == "anger,fear\nfear\n\nanger\n"


@pytest.mark.parametrize("total", ["Total,4", "4,TOTAL"])
def test_rows_without_a_label_are_counted_and_skipped(command, total):
    line = "finetune-bert --model start --max-steps 2 --train x.csv --valid x.csv --out"
    clean = command(f"{line} clean", x_csv=PLAIN)
    status, out, err = command(f"{line} out", x_csv=PLAIN + f"a,-\na,NA\na,nan\na,-\na,\n{total}\n")
    assert (status, out, labels()) == (0, clean[1], ["no", "yes"])
    assert (
        Path("out/model.safetensors").read_bytes() == Path("clean/model.safetensors").read_bytes()
    )
    for note in ("4 rows with no label ('-', 'NA', 'nan')", "1 rows with no label ('')", "line 11"):
        assert err.count(note) == 2


def test_a_table_without_a_header(command):
    text, line = "x1\t1\t\tThe cat slept.\nx1\t0\t*\tCat the slept.\n", f"{FINETUNE} --train x.tsv"
    assert_refused(command(line, x_tsv=text), "pass --text-column with a name or a number")
    _, _, err = command(f"{line} --text-column 4 --label-column 2")
    assert "x.tsv: no header" in err
    clean = "text,label\nThe cat slept.,1\nCat the slept.,0\n"
    command(f"{FINETUNE} --train y.csv --out clean", y_csv=clean)
    assert data() == data("clean")


def test_another_encoding(command):
    text = "label,text\nspam,Win £50 now\nham,Café?\n"
    line = f"{FINETUNE} --train x.csv --valid y.csv"
    assert_refused(command(line, x_csv=text.encode("cp1252"), y_csv=text), "line 2", "--encoding")
    assert_refused(command(f"{line} --encoding rot13"), "not a text encoding")
    assert command(f"{line} --encoding windows-1252")[0] == 0
    command(f"{FINETUNE} --train y.csv --out clean")
    assert data() == data("clean")
    assert command("predict out x.csv --encoding cp1252")[1] == command("predict out y.csv")[1]
    line = "pretrain-bert --model start --train x.csv --valid x.csv --max-steps 1 --out adapted"
    assert command(f"{line} --encoding cp1252")[0] == 0


def test_other_compression(command):
    command(f"{FINETUNE} --train x.csv --out clean", x_csv=PLAIN)
    for suffix, module in (("bz2", bz2), ("xz", lzma)):
        file = {f"x_csv_{suffix}": module.compress(PLAIN.encode())}
        assert command(f"{FINETUNE} --train x.csv.{suffix} --out {suffix}", **file)[0] == 0
        assert data(suffix) == data("clean")
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("x.csv", PLAIN)
    for name in ("x_csv_zip", "x_zip", "x_xlsx"):
        result = command(
            f"{FINETUNE} --train {name.replace('_', '.')}", **{name: packed.getvalue()}
        )
        assert_refused(result, "is a zip archive")


def test_spilled_fields(command):
    text = "label,text,,\nspam,Win now,,\nham,Fine, see you, bye\nham,Yes,,\n"
    assert_refused(command(f"{FINETUNE} --train x.csv", x_csv=text), "line 3", "--skip-bad-rows")
    status, _, err = command(f"{FINETUNE} --train x.csv --skip-bad-rows")
    assert status == 0
    assert "skipped 1 bad rows, the first on line 3" in err
    assert "x.csv: 2 rows" in err
    lines = command("predict out x.csv --skip-bad-rows")[1].splitlines()
    assert list(map(bool, lines)) == [True, False, True]


def test_the_columns_that_are_read_are_named(command):
    _, _, err = command(f"{FINETUNE} --train x.csv", x_csv="label,title,content\n1,a,b\n0,c,d\n")
    assert "reading 'content' and 'label', and not 'title'" in err
    assert "reading 'content', and not 'label', 'title'" in command("predict out x.csv")[2]


def test_pairs_with_an_empty_text_are_counted(command):
    text = "text1,text2,label\na,,1\na,b,0\n"
    assert (
        "x.csv: 1 pairs have an empty text" in command(f"{FINETUNE} --train x.csv", x_csv=text)[2]
    )


def test_each_row_to_predict_gives_a_line(command):
    command(f"{FINETUNE} --train x.csv", x_csv=PLAIN)
    for text in (
        'text\ngood film\n""\nbad film\n',
        "text\ngood film\n\nbad film\n\n",
        "id,text\n1,good film\n2,\n3,bad film\n",
        "id,text\n1,good film\n\n,\n3,bad film\n,\n",
        json_lines({"text": "good film"}, {"text": None}, {"text": "bad film"}),
    ):
        _, out, err = command("predict out x.csv", x_csv=text)
        assert list(map(bool, out.splitlines())) == [True, False, True], text
        assert "1 rows have no text" in err


def test_a_table_under_another_name_is_not_taken_for_text(command):
    command(f"{FINETUNE} --train x.csv", x_csv=PLAIN)
    for text in (PLAIN, json_lines({"text": "a"})):
        assert_refused(command("predict out", text), "pass --format table, or else --format lines")
    assert command("predict out --format lines", PLAIN)[1].count("\n") == 5
    assert command("predict out --format table", PLAIN)[1].count("\n") == 4
    assert command("predict out", "Nice, review\n")[0] == 0


@pytest.mark.parametrize("options", ["", "--text-column 2"])
def test_conllu_gives_its_parts_of_speech(command, options):
    rows = ["1 Anna Anna PROPN NNP _ 2 nsubj _ _", "2 ran run VERB VBD _ 0 root _ SpaceAfter=No"]
    text = "# text = Anna\tran\n" + "".join(row.replace(" ", "\t") + "\n" for row in rows)
    _, _, err = command(f"{FINETUNE} --train x.conllu {options}", x_conllu=text)
    assert labels() == ["PROPN", "VERB"]
    assert "words from column 2, tags from column 4" in err
    assert command(f"predict out x.conllu {options}")[1].split()[::2] == ["Anna", "ran"]


def test_tags_before_their_words(command):
    line, advice = f"{FINETUNE} --train x.bio", "--text-column and --label-column"
    plain = "".join(f"{'NV'[n % 2]} word{n}\n" for n in range(30))
    assert_refused(command(line, x_bio=plain), "column 1 seems to hold the tags", advice)
    assert_refused(command(line, x_bio="B-PER\tanna\nO\tran\n"), "seems to hold the tags", advice)
    assert_refused(command(f"{line} --text-column 2"), "both the word and the tag")
    assert command(f"{line} --text-column 2 --label-column 1")[0] == 0
    assert labels() == ["B-PER", "O"]
    assert_refused(command("predict out x.bio"), "seems to hold the tags")


def test_conll_under_another_name(command):
    command(f"{FINETUNE} --train x.conll", x_conll=TAGGED)
    assert_refused(command("predict out dev.txt", dev_txt="Anna B-PER\nran O\n"), "--format conll")
    assert command("predict out dev.txt --format conll")[1].split()[::2] == ["Anna", "ran"]
    assert len(command("predict out dev.txt --format lines")[1].split()) == 8
    assert command("predict out", "Anna ran\nO Paris\ncats sat\n")[0] == 0


def test_tags_in_json_lines(command):
    rows = [(["anna", "ran"], ["B-PER", "O"]), (["in", "paris"], ["O", "B-LOC"])]
    text = json_lines(*({"id": 1, "tokens": words, "ner_tags": tags} for words, tags in rows))
    status, out, _ = command(f"{LEARN} --train x.jsonl --valid x.jsonl", x_jsonl=text)
    assert (status, json.loads(out)["valid_f1"]) == (0, 100)
    command(f"{FINETUNE} --train x.conll --out clean", x_conll=TAGGED)
    assert data() == data("clean")
    assert command("predict out x.jsonl")[1] == TAGGED.replace(" ", "\t") + "\n"
    assert "new york\t" in command("predict out y.jsonl", y_jsonl='{"tokens": ["new york"]}')[1]
    short = text + json_lines({"tokens": ["a", "b"], "ner_tags": ["O"]})
    shutil.rmtree("out")
    assert_refused(command(f"{FINETUNE} --train x.jsonl", x_jsonl=short), "line 3", "1 for 2")


# The columns of each task's train.tsv and test.tsv, with A, B and Y at the texts and the label.
_NLI = "index|promptID|pairID|genre|" + "|".join(
    f"sentence{n}{kind}" for kind in ("_binary_parse", "_parse") for n in (1, 2)
)
_PAIR, _STS = "sentence1=A|sentence2=B", "index|genre|filename|year|old_index|source1|source2"
_MRPC, _QUESTIONS = "#1 ID|#2 ID|#1 String=A|#2 String=B", "question1=A|question2=B"
_BINARY, _ENTAILS = ["0", "1"], ["entailment", "not_entailment"]
GLUE = {
    "CoLA": ("=gj04|=Y|=|=A", "index|sentence=A", _BINARY),
    "SST-2": ("sentence=A|label=Y", "index|sentence=A", _BINARY),
    "MRPC": (f"\ufeffQuality=Y|{_MRPC}", f"index|{_MRPC}", _BINARY),
    "QQP": (f"id|qid1|qid2|{_QUESTIONS}|is_duplicate=Y", f"id|{_QUESTIONS}", _BINARY),
    "STS-B": (f"{_STS}|{_PAIR}|score=Y", f"{_STS}|{_PAIR}", ["0.400", "5.000"]),
    "MNLI": (
        f"{_NLI}|{_PAIR}|label1=neutral|gold_label=Y",
        f"{_NLI}|{_PAIR}",
        ["contradiction", "entailment", "neutral"],
    ),
    "QNLI": ("index|question=A|sentence=B|label=Y", "index|question=A|sentence=B", _ENTAILS),
    "RTE": (f"index|{_PAIR}|label=Y", f"index|{_PAIR}", _ENTAILS),
    "WNLI": (f"index|{_PAIR}|label=Y", f"index|{_PAIR}", _BINARY),
}


@pytest.mark.parametrize("task", GLUE)
def test_glue_s_layouts_give_what_a_clean_file_does(command, task):
    train, test, names = GLUE[task]
    firsts = ['"Good, very good, very', "the cat", 'bad", dogs', '"paris"']  # GLUE does not quote
    rows = [{"A": a, "B": f"dog {n}", "Y": names[n % len(names)]} for n, a in enumerate(firsts)]

    def tsv(layout):
        columns = [(c if "=" in c else f"{c}=7").split("=") for c in layout.split("|")]
        lines = [[name for name, _ in columns], *([r.get(v, v) for _, v in columns] for r in rows)]
        return "".join("\t".join(line) + "\n" for line in lines if any(line))

    keys = {"A": "text", "B": "text_pair", "Y": "label"}
    clean = json_lines(*({keys[k]: row[k] for k in keys if f"={k}" in train} for row in rows))
    command(f"{FINETUNE} --train x.jsonl --out clean", x_jsonl=clean)
    options = "--text-column 4 --label-column 2" if task == "CoLA" else ""
    line = f"{FINETUNE} --train train.tsv --valid train.tsv {options}"
    status, out, _ = command(line, train_tsv=tsv(train))
    assert (status, data()) == (0, data("clean"))
    assert labels() == (["score"] if task == "STS-B" else names)
    reported = {"CoLA": "matthews", "MRPC": "f1", "QQP": "f1", "STS-B": "spearman"}
    assert f"valid_{reported.get(task, 'accuracy')}" in json.loads(out)
    predicted = command("predict out test.tsv --scores", test_tsv=tsv(test))[1]
    assert predicted == command("predict clean x.jsonl --scores")[1]
    assert len(set(predicted.splitlines())) > 1 < predicted.count("\n") == 4
