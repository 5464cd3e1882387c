"""Question answering: SQuAD's files, windows and metrics, through finetune-bert and predict."""

import gzip
import json

import pytest

from fastformer.models.bert.tokenizer import WordPieces
from fastformer.recipes import text_files
from fastformer.recipes.bert import squad
from fastformer.recipes.bert.answering import Windows
from fastformer.recipes.bert.question_answering import _positions
from fastformer.recipes.bert.squad import Answer, Question
from tests.cli.training import FINETUNE, assert_refused, command  # noqa: F401
from tests.models.berts import VOCABULARY

CONTEXT = "The cat sat, a very good cat. The dogs ran in New  York! Not bad, Anna."


def question(name, text, answer, shift=0):
    answers = [{"text": answer, "answer_start": CONTEXT.find(answer) + shift}] if answer else []
    return {"id": name, "question": text, "answers": answers}


def file_of(*questions, **options):
    paragraphs = [{"context": CONTEXT, "qas": questions}]
    return json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}, **options)


ASKED = question("where", "in", "New  York"), question(7, "dog", "Anna")


def test_answers_in_late_windows_and_abstaining_are_learnt(command):  # noqa: F811
    impossible = question("none", "paris", "") | {"is_impossible": True}
    line = "finetune-bert --model start --out out --train a.json --valid a.json --max-steps 150"
    status, out, err = command(f"{line} --learning-rate 0.01", a_json=file_of(*ASKED, impossible))
    assert (status, json.loads(out)) == (0, {"valid_f1": 100, "valid_exact_match": 100})
    assert "3 questions in 9 windows of at most 16 tokens; 1 have no answer" in err
    withheld = file_of(*({"id": q["id"], "question": q["question"]} for q in (*ASKED, impossible)))
    expected = {"where": "New  York", "7": "Anna", "none": ""}
    assert json.loads(command("predict out", withheld)[1]) == expected
    assert_refused(command("predict out a.json --task tagging"), "BertForQuestionAnswering")


def test_a_misplaced_answer_is_counted_and_named(command):  # noqa: F811
    wrong = question("off-by-one", "cat", "sat", 1), question("too-long", "cat", CONTEXT)
    status, _, err = command(f"{FINETUNE} --train a.json", a_json=file_of(*ASKED, *wrong))
    assert status == 0
    assert "skipped 1 questions whose answer is not at its answer_start: off-by-one" in err
    assert "skipped 1 questions whose answer fits no window: too-long" in err
    assert all(json.loads(command("predict out a.json")[1]).values())  # 1.1 always has an answer


@pytest.mark.parametrize("stride", [1, 3, 128])
@pytest.mark.parametrize("text", ["The", "dogs ran", " New  York", "og", "Anna."])
def test_a_window_has_the_answer_only_if_it_holds_all_of_it(text, stride):
    tokenizer, start = WordPieces.of_vocabulary(VOCABULARY), CONTEXT.find(text)
    asked = Question("1", "cat", CONTEXT, [Answer(text, start)])
    windows, holders = list(Windows(tokenizer, 12, stride).of([asked])), 0
    assert {o for w in windows for o in w.offsets} == set(tokenizer.located(CONTEXT)[1])
    for window in windows:
        first, last = (place - window.row.second_start for place in _positions(window))
        holds = (
            window.offsets[0][0] <= asked.place()[0] and start + len(text) <= window.offsets[-1][1]
        )
        assert holds == (first >= 0)
        if holds:
            found = CONTEXT[window.offsets[first][0] : window.offsets[last][1]]
            assert found == {"og": "dog"}.get(text, text.strip())
        holders += holds
    assert holders


def test_forms_of_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONGEST_LINE", 100)  # the real files are one long line
    forms = file_of(*ASKED), file_of(*ASKED, indent=1).replace("\n", "\r\n")
    found = []
    for data in (
        forms[0].encode(),
        forms[1].encode("utf-16"),
        gzip.compress(forms[0].encode("utf-8-sig")),
    ):
        (path := tmp_path / "a.json").write_bytes(data)
        assert squad.looks_like_squad(path, None)
        found.append(squad.read_squad(path, None, labelled=True))
    assert found == [found[0]] * 3
    assert found[0].questions[1] == Question("7", "dog", CONTEXT, [Answer("Anna", 66)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (file_of(*ASKED)[:-2], "line 1: not SQuAD's JSON"),
        (file_of(ASKED[0], ASKED[0]), "data[0].paragraphs[0].qas[1] repeats the id 'where'"),
        (file_of(*ASKED).replace("66", '"66"'), "qas[1].answers[0] must have 'answer_start'"),
        (file_of(question("a", "cat", "")), "no question of a.json has an answer"),
        (file_of(question("a", "cat", "sat", 2)), "no answer of a.json is usable"),
        (file_of(), "holds no question"),
    ],
)
def test_faults_are_named(command, text, message):  # noqa: F811
    assert_refused(command(f"{FINETUNE} --train a.json", a_json=text), message)


@pytest.mark.parametrize(
    ("true", "given", "f1", "exact"),
    [
        (["The  U.S. Army"], "us army!", 100, 100),
        (["red red car", "blue"], "a red bus", 40, 0),
        ([], "", 100, 100),
        ([], "cat", 0, 0),
        (["cat"], "", 0, 0),
    ],
)
def test_squads_metrics(true, given, f1, exact):
    asked = Question("1", "", "", [Answer(text, 0) for text in true])
    assert squad.score([asked], {"1": given}) == pytest.approx({"f1": f1, "exact_match": exact})
