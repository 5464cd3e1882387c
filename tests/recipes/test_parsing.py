"""Reading, scoring and writing trees."""

import pytest
import torch

from fastformer.models import Transformer, TransformerConfig
from fastformer.recipes.parsing import scoring
from fastformer.recipes.parsing.notation import Notation, enough_tokens
from fastformer.recipes.parsing.parser import Parser
from fastformer.recipes.parsing.trees import read_trees, words_of
from fastformer.recipes.text_files import InputError

CLEAN = "(ROOT (S (NP (NNS Cats)) (VP (VBP sleep) (PRN (-LRB- -LRB-) (RB often))) (. .)))"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "trees").write_text(text, "utf-8")
        return list(read_trees(tmp_path / "trees"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(" (", "\r\n\t("),
        CLEAN.replace(" (", "("),
        CLEAN.replace("ROOT", ""),
        CLEAN.replace("ROOT", "TOP"),
        CLEAN[6:-1],
        f"# sent_id = 1 :-)\n{CLEAN}",
        CLEAN.replace("(NP", "(NP-SBJ=2").replace("(VP", "(VP|X"),
        CLEAN.replace("(PRN", "(S (NP-SBJ (-NONE- *-1))) (-NONE- 0) (PRN"),
    ],
)
def test_forms_of_one_tree(read, text):
    assert list(map(str, read(f"{text}\n\n{text}\n{text}"))) == [CLEAN] * 3


def test_any_depth_and_words_that_look_like_labels(read):
    text = f"(ROOT{' (NP' * 3000} (NN ROOT) (NN a\u00a0b){')' * 3001}"
    assert list(map(str, read(text))) == [text]
    assert words_of(" ROOT\u2028a\u00a0b \u00a0\t") == read(text)[0].words


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{CLEAN}\n{CLEAN[:-1]}\n", "line 2: unbalanced.*end of the file"),
        (f"{CLEAN}\n{CLEAN[:-1]}\n{CLEAN})", "line 2: unbalanced.*begins on line 3"),
        ("( (S (NN a))\n( (S (NN b))))", "line 1: unbalanced.*begins on line 2"),
        (f"{CLEAN}\n\n{CLEAN})", "line 3: a closing bracket too many"),
        ("Cats sleep.", "line 1: 'Cats' outside any tree"),
        ("(S\n(NP the cat))", r"line 2: expected \(TAG word\)"),
        ("(S (NN a) b)", r"line 1: expected \(TAG word\)"),
        ("(S\n\n(-LRB- () (NN a) (-RRB- )))", "line 3: .*written -LRB-"),
    ],
)
def test_faults_have_their_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_evalbs_rules(read):
    true = read("(S (NP (NP (NN a))) (VP (VB b) (PRT (RP c))) (X (, ,)) (. .))")
    # PRT is ADVP, punctuation has no place, a repeated bracket counts twice, and the root never.
    given = read("(S (NP (NN a)) (VP (VB b) (ADVP (RB c)) (NN ,) (. .)))")
    assert scoring.score(true, given) == pytest.approx(
        {"f1": 800 / 9, "precision": 100, "recall": 80, "exact_match": 0, "tag_accuracy": 200 / 3}
    )


def test_the_right_branching_baseline(read):
    trees = read("(S (NP (DT a) (NN b)) (VP (VB c) (NN d)) (. .))")
    (baseline,) = scoring.right_branching(trees, like=trees)
    assert str(baseline) == "(ROOT (S (DT a) (VP (NN b) (VP (VB c) (NN d) (. .)))))"


def test_the_grammar_allows_every_true_tree(read):
    trees = read(f"{CLEAN} (ROOT (NN x)) (ROOT (NP (NP (NN x))) (NP (NN y)))")
    notation = Notation.train(trees, 300, lowercase=False)
    for tree in trees:
        pieces = notation.pieces(tree.words)
        allowed = notation.grammar([pieces], enough_tokens(pieces), torch.device("cpu"))
        ids = torch.tensor([[1, *notation.target(pieces, tree)]])
        assert all(
            allowed(torch.tensor([0]), ids[:, :n])[0, ids[0, n]] for n in range(1, ids.shape[1])
        )
        assert notation.tree(tree.words, ids[0].tolist()) == tree


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("positions", ["sinusoidal", "learned"])
@pytest.mark.parametrize("favourite", range(3), ids=["opening", "tagging", "closing"])
def test_any_model_writes_whole_trees_over_its_words(read, favourite, positions, beams):
    notation = Notation.train(read(CLEAN), 300, lowercase=False)
    sizes = {"d_model": 8, "nhead": 1, "num_encoder_layers": 1, "num_decoder_layers": 1}
    sizes |= {"dim_feedforward": 8, "positions": positions, "max_positions": 24}
    model = Transformer(TransformerConfig(vocab_size=len(notation), **sizes))
    logits = model._logits
    model._logits = lambda hidden: logits(hidden) + 20 * (notation.kinds == favourite)
    trees = Parser(model, notation, beams)([["é"], ["(", "f(x)", "."], ["a", "b"]])
    again = read("\n".join(map(str, trees)))
    assert [tree.words for tree in again] == [["é"], ["-LRB-", "f-LRB-x-RRB-", "."], ["a", "b"]]
