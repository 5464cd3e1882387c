"""Calls so small that the host's time is all there is, as on a GPU with a batch of sentences."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import fastformer as ff
from fastformer.bench import counting, stand_ins, steps, whole_step
from fastformer.bench.accuracy import Comparison
from fastformer.bench.bert import BertFineTuning, BertShape, BertStep
from fastformer.bench.lengths import Batch
from fastformer.bench.machine import cpu_kernels
from fastformer.bench.steps import STOCK, TrainingStep
from fastformer.bench.translation import TransformerStep
from fastformer.bench.users_model import UsersModelStep
from fastformer.bench.workload import OURS, Contender, Outcome, Verdict, Workload
from fastformer.models import TransformerConfig
from fastformer.step import batches

BERTS = ("accelerate", "bert")  # Hugging Face's under `ff.accelerate`, and that of `ff.models`
MODELS = (*BERTS, "llama", "transformer")

_WIDTH, _VOCABULARY = 8, 16
_NARROW_BERT = BertShape(12, _WIDTH, 1, _VOCABULARY)
_NARROW_TRANSFORMER = TransformerConfig.preset(
    "base", vocab_size=_VOCABULARY, d_model=_WIDTH, nhead=1, dim_feedforward=4 * _WIDTH
)
_MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
_SENTENCE_TOKENS = 14


@dataclass(frozen=True)
class _Host(Workload):
    """The case is one of MODELS, "+", and where or how it runs."""

    op = "host"

    @property
    def model(self) -> str:
        return self.case.partition("+")[0]

    @property
    def path(self) -> str:
        return self.case.partition("+")[2]

    @property
    def is_stood_in(self) -> bool:
        return self.path in stand_ins.PATHS

    def in_its_setting(self, measure: Callable[[], Outcome], device: torch.device) -> Outcome:
        if device.type == "cuda":
            return measure()
        return stand_ins.run(self.path if self.is_stood_in else "cpu", measure)

    def obstacle(self) -> str | None:
        if self.model != "transformer" and importlib.util.find_spec("transformers") is None:
            return "needs transformers: pip install 'fastformer[huggingface]'"
        if not (self.is_stood_in or torch.cuda.is_available() or cpu_kernels().instruction_sets):
            return "needs the CPU extension"
        return None

    def baselines(self, device: torch.device) -> tuple[str, ...]:
        return (STOCK,)

    def counts(self, contender: Contender, device: torch.device) -> dict[str, int]:
        return counting.count(contender.run, device)


@dataclass(frozen=True)
class HostStep(_Host):
    """Forward and backward at full depth, with dropout and padding, and no optimizer.

    It runs on the device ("cpu" or "card"), or on a launch path with idle kernels.
    """

    @property
    def size(self) -> str:
        return f"12x{_WIDTH}"  # layers and width

    def obstacle(self) -> str | None:
        if self.path == "triton" and importlib.util.find_spec("triton") is None:
            return "needs Triton: pip install triton"
        return super().obstacle()

    def contender(self, name: str, device: torch.device) -> Contender:
        step = self._step
        model = self._model(step, name, device)
        inputs = {key: tensor.to(device) for key, tensor in step.inputs(name)[0].items()}
        parameters = list(model.parameters())

        def run() -> list[Tensor]:
            with steps.precision(device, self.dtype):
                loss = step.loss(model, inputs)
            loss.backward()
            for parameter in parameters:
                parameter.grad = None
            return []

        if self.is_stood_in:  # packing first proves itself, which takes real results
            with ff.use_backend("reference"):
                run()
        return Contender(run, run, run)

    def check(self, device: torch.device) -> Verdict:
        """On the device's own kernels: idle ones have no results."""
        return replace(self._step.check(device), values={})

    def _model(self, step: TrainingStep, name: str, device: torch.device) -> Any:
        model: Any = step.build(name, device).train()
        if name == STOCK and self.is_stood_in and self.model in BERTS:
            model.set_attn_implementation("sdpa")  # as on a card; a CPU may prefer eager
        return model

    @property
    def _step(self) -> Any:
        if self.model == "transformer":
            return TransformerStep("", self.dtype, 2, ((4, 4), (2, 2)), config=_NARROW_TRANSFORMER)
        if self.model == "llama":
            return _TwoRows("", self.dtype, 2, _narrow_llama(), (4, 2))
        kind = BertStep if self.model == "accelerate" else BertFineTuning
        return kind("", self.dtype, 2, 4, padded=True, model=_NARROW_BERT)


@dataclass(frozen=True)
class HostWholeStep(HostStep):
    """With clipping and AdamW, and ours as a replay of `ff.TrainingStep`'s graph.

    Without a card a replay takes no time, and its launches are counted by running it as Python.
    """

    @property
    def size(self) -> str:
        return f"{super().size}+optim"

    def remark(self, device: torch.device) -> str | None:
        caveat = "stock's time is too long: here its clipping and optimizer loop over the tensors"
        return caveat if self.is_stood_in else None

    def contender(self, name: str, device: torch.device) -> Contender:
        step = self._whole
        model, inputs = self._model(step, name, device), step.inputs(name)[0]
        train = whole_step.trainer(name, model, self.dtype)

        def run() -> list[Tensor]:
            train(inputs)
            return []

        if self.is_stood_in:  # packing first proves itself, which takes real results
            with ff.use_backend("reference"), torch.no_grad(), steps.precision(device, self.dtype):
                model(**inputs)
        return Contender(run, lambda: [run() for _ in range(whole_step.CAPTURING_ROUNDS)], run)

    def counts(self, contender: Contender, device: torch.device) -> dict[str, int]:
        calls = super().counts(contender, device)["python_calls"]
        batch = batches.Batch.of(self._whole.inputs(OURS)[0], None)
        with stand_ins.replaying_as_python(batch):
            return super().counts(contender, device) | {"python_calls": calls}

    @property
    def _whole(self) -> Any:
        return replace(self._step, batch=16, length=16)  # rounded up, it still has padding


class _TwoRows(UsersModelStep):
    def _batches(self, name: str) -> list[Batch]:
        return [self.sentences]


def _narrow_llama() -> Any:
    import transformers

    sizes: dict[str, Any] = {"hidden_size": _WIDTH, "intermediate_size": 4 * _WIDTH}
    sizes |= {"num_hidden_layers": 12, "num_attention_heads": 1, "vocab_size": _VOCABULARY}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


@dataclass(frozen=True)
class Sentence(_Host):
    """One sentence, as a tokenizer gives it, through an encoder of MiniLM's size. No gradient."""

    @property
    def size(self) -> str:
        return str(_SENTENCE_TOKENS)

    def contender(self, name: str, device: torch.device) -> Contender:
        encode = self._encoder(name, device, self.dtype)
        return Contender(encode, encode, encode)

    def check(self, device: torch.device) -> Verdict:
        (exact,) = self._encoder(STOCK, device, torch.float32)()
        error, slack = (
            (self._encoder(name, device, self.dtype)()[0] - exact).abs().max().item()
            for name in (OURS, STOCK)
        )
        return Verdict(
            [Comparison("output", error, 2 * slack + steps.floor(self.dtype))], self.size
        )

    def _encoder(
        self, name: str, device: torch.device, dtype: torch.dtype
    ) -> Callable[[], list[Tensor]]:
        import transformers

        torch.manual_seed(0)
        sizes: dict[str, Any] = _MINILM
        model: Any = transformers.BertModel(transformers.BertConfig(**sizes))
        if name == OURS and self.model == "accelerate":
            ff.accelerate(model)
        elif name == OURS:
            stock, model = model, ff.models.BertModel(ff.models.BertConfig(**sizes))
            model.load_state_dict(stock.state_dict())
        model.to(device).eval()
        words = range(1, model.config.vocab_size)
        ids = steps.random_tokens((_SENTENCE_TOKENS,), _SENTENCE_TOKENS, words)[0].to(device)
        mask, types = torch.ones_like(ids), torch.zeros_like(ids)

        def encode() -> list[Tensor]:
            with torch.no_grad(), steps.precision(device, dtype):
                return [model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state]

        return encode
