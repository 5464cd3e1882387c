import pytest

from fastformer.recipes.bert import conll, metrics
from fastformer.recipes.headers import Columns
from fastformer.recipes.tables import read_table, stream_table
from fastformer.recipes.text_files import InputError, Reading

ROWS = [(('"Good," she said',), "1"), (("bad; très",), "0")]
CSV = 'text,label\n"""Good,"" she said",1\nbad; très,0\n'
TSV = 'sentence\tlabel\n"Good," she said\t1\nbad; très\t0\n'
JSONL = '{"Text": "\\"Good,\\" she said", "label": 1}\n\n{"label": "0", "text": "bad; très"}\n'
SENTENCES = [(["#", "New", "York"], ["O", "B-LOC", "I-LOC"]), (['"', "é"], ["O", "B-PER"])]
CONLL = '#\tO\nNew\tB-LOC\nYork\tI-LOC\n\n"\tO\né\tB-PER\n'


@pytest.fixture
def file(tmp_path):
    def file(text, encoding="utf-8"):
        (tmp_path / "data").write_bytes(text.encode(encoding))
        return tmp_path / "data"

    return file


def rows(path, *columns):
    return [record[1:] for record in read_table(path, Columns(*columns))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [CSV, TSV, JSONL])
def test_formats_and_encodings(file, text, encoding):
    assert rows(file(text.replace("\n", "\r\n"), encoding)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        'TEXT;Label\n"""Good,"" she said";1,0\n"bad; très";0,0\n',
        'id, label, text,,\n7, 1.0, """Good,"" she said",,\n,,,,\n8, 0.0, bad; très,,\n',
        "Reviews, by sentiment\nsep=,\n\n" + CSV,
        "Text\t\n\t\n" + TSV + "\n\t\n  \n",
        CSV.replace("text", "opinion"),
        CSV.replace("\n", "\r") + "\n",
        CSV.replace("; ", ";\r"),
        CSV.replace("\nbad", "\ntext,label\nbad"),
        CSV.replace("\nbad", "\nText, Label\nbad"),
        "Film reviews, 2024\n" + CSV.replace("text", "opinion"),
        'text\tlabel\n"""Good,"" she said"\t1\nbad; très\t0\n',
        '"text"\t"label"\n"""Good,"" she said"\t"1"\n"bad; très"\t"0"',
    ],
)
def test_tables_as_people_have_them(file, text):
    assert rows(file(text)) == ROWS


@pytest.mark.parametrize("texts", [['"opens', "between", 'closes"'], ['"whole"', "plain"]])
def test_quotes_in_tsv_are_text_and_swallow_no_row(file, texts):
    path = file("label\ttext\n" + "".join(f"x\t{text}\n" for text in texts))
    assert rows(path) == [((text,), "x") for text in texts]


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_field_may_be_long_and_hold_line_breaks(file, delimiter):
    text = "a\n\nb\t" + "c" * 200_000
    path = file(f'text|label\n"{text}"|x\nd|y\n'.replace("|", delimiter))
    assert read_table(path, Columns()) == [(2, (text,), "x"), (5, ("d",), "y")]


def test_pairs_and_named_columns(file):
    path = file("index,question,sentence,label,Stars\n0,q,s,TRUE,5\n")
    assert rows(path) == [(("q", "s"), "true")]
    assert rows(path, ["Sentence"], ["stars"]) == [(("s",), "5")]
    assert rows(file("id,text\n1,a\n"), [], (), False) == [(("a",), "")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("text,label\n\n", "has no rows"),
        ("good,1\nbad,0\n", "line 1: expected a header, and found no text column among 'good'"),
        ("good,1\nfirst,class\nbad,0\n", "line 1: expected a header"),
        ("Title\nid,text,stars\n1,a,5\n", "line 2: .* no label column .* pass --label-column"),
        ("text,review,label\na,b,1\n", "line 1: .* more than one text column"),
        ("text,label,Label\na,0,1\n", "line 1: .* more than one column 'label'"),
        ("text,label\na,1\nwell, no,0\n", "line 3: 3 fields, but the header has 2; .* quotes"),
        ("text\tlabel\na\t1\nb\n", "line 3: 1 fields"),
        ('text,label\na,1\n"open,0\nb,1\n', "line 3: a stray quote"),
        ("id,text,label\n1,a,1\nTotal,,1\n", "line 3: the text is empty"),
        ("id,label\n1,1\n", "line 1: .* no text column"),
        ('[\n{"text": "a", "label": 1}]', "is a JSON array"),
        (JSONL + '{"text": "a"', "line 4: not JSON"),
        (JSONL + "[1]", "line 4: each line must be a JSON object"),
        (JSONL + '{"text": "a"}', "line 4: no label column"),
        (JSONL + '{"text": "a", "label": {}}', "line 4: label must be .* not an object"),
        (JSONL + '{"text": ["a"], "label": 1}', "line 4: text must be a string"),
        (JSONL + '{"text": NaN, "label": 1}', "line 4: the text is empty"),
        (JSONL + '{"text": "\\ud83d", "label": 1}', "line 4: .* surrogates"),
        (JSONL + '{"text": "a", "text_pair": "b", "label": 1}', "line 4: single texts are mixed"),
    ],
)
def test_faults_in_tables(file, text, message):
    with pytest.raises(InputError, match=f"data,? {message}"):
        rows(file(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('text,label\n"Great,1\nawful,0\nthe 12",0\nfine,1\n', "line 2: a stray quote joins 3"),
        ('label,text\n1,"Great\n0,the 12"\n0,poor\n', "line 2: a stray quote joins 2"),
        ('text,label\n"Great,4.5\nthe 12",0.2\nfine,3.1\n', "line 2: a stray quote joins 2"),
        ("text,label\ngood,1\nlabel,text\n0,bad\n", "line 3: a second header"),
    ],
)
def test_no_row_is_swallowed_or_misread(file, text, message):
    with pytest.raises(InputError, match=message):
        rows(file(text))


def test_one_column_of_csv_is_quoted_as_csv(tmp_path):
    (tmp_path / "new.csv").write_text('Films\ntext\n"Good, warm"\n"One\ntwo"\nText\n')
    found = [texts[0] for texts, _ in rows(tmp_path / "new.csv", (), (), False)]
    assert found == ["Good, warm", "One\ntwo", "Text"]


def test_a_row_is_not_taken_for_the_header(file):
    path = file("id,body\n1,nice\n2,Review\n3,meh\n")
    with pytest.raises(InputError, match=r"line 1: .* pass --text-column"):
        rows(path, (), (), False)
    assert len(rows(path, ["body"], (), False)) == 3


def sentences(path, *columns):
    return [sentence[1:] for sentence in conll.read_conll(path, conll.Columns(*columns), Reading())]


@pytest.mark.parametrize(
    "text",
    [
        CONLL,
        CONLL.replace("\n\n", "\n\t\n \n") + "\n\n",
        "-DOCSTART- -X- O\n\n" + CONLL.replace("\t", "  NN ").replace("\n\n", "\n-DOCSTART-\n"),
        "# A title\n# text = # New York\n" + CONLL.replace("\t", " "),
        "Token\tTag\n" + CONLL.replace("B-", "b-").replace("\tO", "\to\t"),
    ],
)
def test_conll_as_people_have_it(file, text):
    assert sentences(file(text, "utf-16")) == SENTENCES


def test_conll_columns(file):
    path = file("1\tNew York\tPROPN\t_\n2\tsat\tVERB\t_\n")
    assert sentences(path, 1, 2) == [(["New York", "sat"], ["PROPN", "VERB"])]
    with pytest.raises(InputError, match="line 1: column 1 numbers the words"):
        sentences(path)
    assert sentences(file("a\nb\n\nc\n"), None, None, False) == [(["a", "b"], []), (["c"], [])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n-DOCSTART- O\n", "has no sentences"),
        (CONLL + "#hashtag\n", "line 7: expected 2 columns, .* found 1"),
        ("a,O\nb,O\n", "line 1: expected 2 columns"),
        ("My corpus\n\n" + CONLL, "line 1: 'corpus' is not a tag"),
    ],
)
def test_faults_in_conll(file, text, message):
    with pytest.raises(InputError, match=f"data,? {message}"):
        sentences(file(text))


@pytest.mark.parametrize(
    "tags",
    [
        "B-a I-a B-a O B-b-c B-a",
        "I-a I-a B-a O I-b-c I-a",
        "B-a E-a S-a O S-b-c S-a",
        "B-a L-a U-a O U-b-c U-a",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    assert metrics.entities(tags.split()) == {("a", 0, 1), ("a", 2, 2), ("b-c", 4, 4), ("a", 5, 5)}


@pytest.mark.parametrize(
    "tags",
    ["B_X I_X I_X O B_X B_X", "X-B X-I X-I O X-B X-B", "B I I O B B", "B-X M-X E-X O S-X S-X"],
)
def test_other_spellings_of_tags(tags):
    assert {entity[1:] for entity in metrics.entities(tags.split())} == {(0, 2), (4, 4), (5, 5)}


def test_conllu_s_extra_nodes_are_not_words(file):
    path = file("1-2\tdon't\t_\n1\tdo\tAUX\n2\tn't\tPART\n2.1\tgo\t_\n")
    assert sentences(path, 1, 2) == [(["do", "n't"], ["AUX", "PART"])]


def test_a_no_break_space_is_a_word(file):
    assert sentences(file("a\tO\n\xa0\tO\n")) == [(["a", "\xa0"], ["O", "O"])]


def test_an_entity_counts_only_with_its_kind_its_ends_and_its_sentence():
    true = [["B-a", "I-a", "B-b"], ["B-a", "O", "B-a"], ["O"]]
    given = [["B-a", "O", "B-a"], ["O", "O", "I-a"], ["B-a"]]
    assert metrics.entity_scores(true, given) == {"f1": 25, "precision": 25, "recall": 25}
    assert metrics.entity_scores(true[1:2], given[1:2])["recall"] == 50
    assert metrics.entity_scores([["O"]], [["O"]])["f1"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "2\ta, b, c\n1\td\n",
        '2,"a, b, c"\n1,d\n',
        '"2"\t"a, b, c"\n"1"\t"d"\n',
        "label\tsentence\n2\ta, b, c\n1\td\n",
        "Reviews\nstars;text\n2;a, b, c\n1;d\n",
    ],
)
def test_columns_by_number_lose_no_row_and_read_no_header(file, text):
    assert rows(file(text), ["2"], ["1"]) == [(("a, b, c",), "2"), (("d",), "1")]
    assert len(rows(file(text), ["2"], (), False)) == 2


def test_a_number_that_is_a_name(file):
    assert rows(file(",0,1\n0,good,x\n"), ["0"], ["1"]) == [(("good",), "x")]
    assert rows(file("town,2019,2020\nOslo,good,x\n"), ["2019"], ["2020"]) == [(("good",), "x")]
    with pytest.raises(InputError, match="pass --text-column"):
        rows(file("good,2\nbad,1\n"), [], ["2"])
    with pytest.raises(InputError, match="line 1: found no column '3'"):
        rows(file("good,x\n"), ["1"], ["3"])


def test_newer_names_of_columns_yield_to_older_ones(file):
    assert rows(file("text,words,class,score,tags\na,1,x,0.5,t\n")) == [(("a",), "x")]


@pytest.mark.parametrize("text", ['text\tlabel\n"a\nb"\t1\nc\nd\t0\n', JSONL + "{\n" + JSONL])
def test_only_the_bad_rows_are_skipped(file, text):
    notes = []
    records = list(stream_table(file(text), Columns(), Reading(None, True, notes.append)))
    assert [r.texts[0] for r in records] in (["a\nb", "d"], [texts[0] for texts, _ in ROWS] * 2)
    assert notes[-1].endswith("skipped 1 bad rows, the first on line 4")


def test_a_comment_may_hold_a_tab(file):
    assert sentences(file("# text = a\tb\n# from\tsomewhere\n" + CONLL)) == SENTENCES
