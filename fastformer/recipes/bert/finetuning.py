"""What fine-tuning's tasks share: the model that they start from, and their rows."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastformer.models.bert.checkpoint import Source
from fastformer.models.bert.pretrained import Pretrained
from fastformer.recipes.bert import common
from fastformer.recipes.bert.prediction import Predictor
from fastformer.recipes.bert.rows import Rows
from fastformer.recipes.digest import Digest
from fastformer.recipes.run import Run


@dataclass(frozen=True)
class Recipe:
    model: str
    batch_size: int
    max_length: int | None
    train: Path
    valid: Path | None
    task: str | None = None  # None: as the labels suggest
    no_label: Sequence[str] | None = None  # the labels that mean "none"; None: the usual ones


def predates_tasks(run: Run) -> bool:
    """Whether a run began when every label was a class, and CoNLL-U's tag its last column."""
    return bool(run.checkpoint) and "task" not in run.state["identity"]


class Finetuning(common.BertTask[int]):
    """An example is the number of a row. The tokenizer comes first, so that no text is held."""

    rows: Rows
    examples: "array[int]"

    def __init__(self, run: Run, recipe: Recipe, pairs: bool = False) -> None:
        run.depends_on(
            {name: getattr(recipe, name) for name in ("model", "batch_size", "max_length")}
        )
        self.run, self.recipe = run, recipe
        self.source = (
            Source(run.checkpoint) if run.checkpoint else common.locate(recipe.model, run.say)
        )
        self.tokenizer = common.load_tokenizer(self.source)
        self.limit = common.length_limit(self.source.config(), recipe.max_length, pairs)

    def batches(self, epoch: int) -> list["array[int]"]:
        size, seed = self.recipe.batch_size, self.run.settings.seed
        return common.shuffled_batches(self.examples, size, seed, epoch)

    def tokens(self, example: int) -> int:
        return self.rows.starts[example + 1] - self.rows.starts[example]

    def _depend_on(self, task: str, data: Digest) -> None:
        self.run.depends_on({"data": str(data)})
        if not predates_tasks(self.run):
            self.run.depends_on({"task": task, "rows with a label": len(self.examples)})

    def _load(self, kind: type[Pretrained], labels: list[str], problem: str | None = None) -> None:
        names = self.source.config().id2label
        known = [names[index] for index in range(len(names))]
        labels = known if sorted(known) == sorted(labels) else labels  # a head keeps its order
        self.model, notes = common.load_model(
            kind, self.source, id2label=dict(enumerate(labels)), problem_type=problem
        )
        self.run.say(*notes)
        if known != labels and len(known) == len(labels) and known[0] != "LABEL_0":
            self.model._initialize(self.model.get_submodule("classifier"))
            self.run.say(f"{self.recipe.model} has other labels, so the classifier starts afresh")
        self.predictor = Predictor(self.model, self.tokenizer, self.run.settings.micro_batch_tokens)

    def _summarize(self, path: Path, unit: str, rows: Rows, examples: Sequence[int]) -> None:
        cut = sum(map(rows.truncated.__getitem__, examples))
        self.run.say(f"{path}: {len(examples):,} {unit}, {cut:,} truncated to {self.limit} tokens")


def listing(labels: Sequence[str]) -> str:
    return f"{len(labels):,} labels: {', '.join(labels[:20])}{', ...' * (len(labels) > 20)}"
