"""The training loop of every recipe."""

import math
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from fastformer.models import folders
from fastformer.recipes import checkpoints, integrity
from fastformer.recipes.best import Best
from fastformer.recipes.interruptions import catching_signals
from fastformer.recipes.optimization import Updater, autocast, is_out_of_memory
from fastformer.recipes.run import Run
from fastformer.recipes.task import Task
from fastformer.recipes.text_files import InputError

_LOG_EVERY = 10


@dataclass
class _Progress:
    step: int = 0
    epoch: int = 0
    position: int = 0  # batches done in this epoch
    seconds: float = 0.0  # over all invocations


def train(task: Task[Any], run: Run) -> dict[str, Any]:
    """Trains, and leaves the result in the run's folder. Returns its validation metrics.

    Ctrl-C, SIGTERM and SIGHUP end the step, save a checkpoint and raise KeyboardInterrupt.
    """
    metric = run.settings.keep_best
    best = None if metric is None else Best(task, run, metric)
    run.claim()
    loop = _Loop(task, run, best)
    with catching_signals() as interrupt, loop.saving_if_memory_runs_out():
        loop.train(interrupt)
    return loop.finish() if run.is_main else {}


class _Loop:
    def __init__(self, task: Task[Any], run: Run, best: Best | None) -> None:
        self.task, self.run, self.settings, self.best = task, run, run.settings, best
        self.updater = Updater(task, run)
        self.progress = _Progress()
        if run.checkpoint:
            self.progress = _Progress(**{f.name: run.state[f.name] for f in fields(_Progress)})
            checkpoints.load_optimizer(run.checkpoint, task.model, self.updater.optimizer)
            if run.state["loss_scaler"]:
                self.updater.scaler.load_state_dict(run.state["loss_scaler"])
            run.say(f"Resuming from {run.checkpoint}")
        self.saved_step, self.earlier_seconds = self.progress.step, self.progress.seconds
        self.last_finite_step, self.is_updating = self.progress.step, False
        # Reading a loss waits for the card, so that is put off until something depends on it.
        self.unread: list[tuple[Tensor, int]] = []  # the loss and the tokens of each step
        self.window: list[tuple[float, int]] = []  # likewise, since the last line of the log
        self.window_seconds = 0.0

        # Epochs may differ in length by a few batches, so with `epochs` this is approximate.
        self.total_steps = self.settings.max_steps or 0
        if self.settings.epochs:
            steps = self.settings.epochs * len(task.batches(0))
            self.total_steps = min(steps, self.total_steps or steps)

    def train(self, interrupt: threading.Event) -> None:
        run, settings, progress = self.run, self.settings, self.progress
        interrupted = out_of_time = False
        batch: Sequence[Any] = ()
        with tqdm(
            initial=progress.step,
            total=self.total_steps,
            unit="step",
            mininterval=1,
            dynamic_ncols=True,
            disable=not run.is_main,
        ) as bar:
            for batch, ends_epoch in self._batches():
                progress.step += 1
                rate = settings.rate_at(progress.step, self.total_steps)
                interrupted, out_of_time = self._step(batch, rate, interrupt)
                is_last = interrupted or out_of_time or progress.step == self.total_steps
                bar.update()
                is_logged = is_last or progress.step % _LOG_EVERY == 0
                is_due = progress.step % settings.validate_every == 0 or (ends_epoch and self.best)
                is_saved = progress.step % settings.save_every == 0
                if is_logged or is_due or is_saved or progress.step == 1:
                    self._read_losses()
                    bar.set_postfix_str(self._summary(), refresh=False)
                if is_logged:
                    self._log(learning_rate=rate, **self._means(), **self._loss_scale())
                    self.window, self.window_seconds = [], 0.0
                if interrupted or out_of_time or progress.step == settings.max_steps:
                    break
                if self.last_finite_step < progress.step:  # unread, or fp16 has skipped it
                    continue
                if is_due and not is_last:
                    self._validate()
                if is_saved:
                    self._save()
        self._read_losses()
        if not interrupted:
            self._check_final_weights(batch)
        self._save()
        if interrupted:
            run.say(f"Saved step {progress.step}. Add --resume to the command to continue.")
            raise KeyboardInterrupt
        if out_of_time and settings.schedule == "linear" and progress.step < self.total_steps:
            run.say(
                f"Time ran out at step {progress.step} of {self.total_steps}, before the rate had "
                "decayed. Add --resume to continue, or set --max-steps to what fits the time."
            )

    @contextmanager
    def saving_if_memory_runs_out(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            # An update allocates only before it changes the weights, so they are the last step's.
            if is_out_of_memory(error) and self.run.processes == 1 and self.progress.step > 1:
                traceback.clear_frames(error.__traceback__)  # which hold the activations
                self.updater.optimizer.zero_grad()
                self.progress.step -= self.is_updating
                self.progress.position -= self.is_updating
                self._read_losses()
                self._save()
                self.run.say(f"Saved step {self.saved_step}. Add --resume to continue.")
            raise

    def finish(self) -> dict[str, Any]:
        run, settings = self.run, self.settings
        faults: list[str] = []
        averaged = checkpoints.worth_averaging(
            run.folder, settings.save_every, settings.average, faults
        )
        run.say(*(f"Left out of the average: {fault}" for fault in faults))
        if len(averaged) > 1:
            self.task.model.load_state_dict(checkpoints.mean_weights(list(averaged.values())))
        metrics = self._validate(averaged_steps=list(averaged))
        result, save = {**asdict(self.progress), "averaged_steps": list(averaged)}, self.task.save
        if best := self.best:
            result["best_step"], metrics, save = (
                best.record["step"],
                best.record["metrics"],
                best.copy_to,
            )
            if result["best_step"] != self.progress.step:
                result["averaged_steps"] = [result["best_step"]]
            run.say(f"Step {result['best_step']} has the best {best.metric}")
        with folders.atomic_write(run.folder) as staging:
            save(staging)
            record = result | metrics | {"identity": run.identity}
            integrity.write_record(staging / checkpoints.RESULT, record)
        run.say(f"Saved the model to {run.folder}")
        return metrics

    def _batches(self) -> Iterator[tuple[Sequence[Any], bool]]:
        """Each with whether it ends an epoch."""
        progress, settings = self.progress, self.settings
        while progress.epoch < (settings.epochs or math.inf):
            batches = self.task.batches(progress.epoch)
            if not len(batches):
                raise InputError("there is nothing to train on")
            for batch in batches[progress.position :]:
                if progress.step >= (settings.max_steps or math.inf):
                    return
                progress.position += 1
                yield batch, progress.position == len(batches)
            progress.epoch, progress.position = progress.epoch + 1, 0

    def _step(
        self, batch: Sequence[Any], rate: float, interrupt: threading.Event
    ) -> tuple[bool, bool]:
        """Returns whether any process was interrupted, and whether any is out of time."""
        started = time.monotonic()
        sizes = [self.task.tokens(example) for example in batch]
        self.is_updating = True
        loss = self.updater.update(batch, sizes, self.progress.step, rate)
        self.is_updating = False
        is_late = time.monotonic() - self.run.started >= 60 * (
            self.settings.max_minutes or math.inf
        )
        stops = [interrupt.is_set(), is_late]
        if self.run.processes > 1:  # all have to stop at the same step
            dist.all_reduce(shared := torch.cat((loss[None], loss.new_tensor(stops))))
            loss, stops = shared[0], shared[1:].tolist()
        self.unread.append((loss, sum(sizes)))
        self.window_seconds += time.monotonic() - started
        return bool(stops[0]), bool(stops[1])

    def _read_losses(self) -> None:
        if not self.unread:
            return
        started, scaler = time.monotonic(), self.updater.scaler
        losses, tokens = zip(*self.unread, strict=True)
        first, self.unread = self.progress.step - len(losses) + 1, []
        for step, (loss, count) in enumerate(
            zip(torch.stack(losses).tolist(), tokens, strict=True), first
        ):
            if math.isfinite(loss):
                self.last_finite_step = step
                self.window.append((loss, count))
            elif not scaler.is_enabled() or scaler.get_scale() < 1:  # else the scaler may recover
                raise self._diverged(f"the loss is {loss}", step)
        self.window_seconds += time.monotonic() - started

    def _means(self) -> dict[str, float]:
        if not self.window:
            return {}
        loss, tokens = map(sum, zip(*self.window, strict=True))
        return {"loss": loss / len(self.window), "tokens_per_second": tokens / self.window_seconds}

    def _loss_scale(self) -> dict[str, float]:
        scaler = self.updater.scaler
        return {"loss_scale": scaler.get_scale()} if scaler.is_enabled() else {}

    def _summary(self) -> str:
        means = self._means()
        return "loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s".format(**means) if means else ""

    def _log(self, **record: Any) -> None:
        self._read_clock()
        place = {name: getattr(self.progress, name) for name in ("step", "epoch", "seconds")}
        self.run.log(place | record)

    def _read_clock(self) -> None:
        self.progress.seconds = round(self.earlier_seconds + time.monotonic() - self.run.started, 2)

    def _validate(self, **labels: Any) -> dict[str, float]:
        if not self.run.is_main:
            return {}
        with self._evaluating():
            metrics = {f"valid_{name}": value for name, value in self.task.validate().items()}
        if not all(map(math.isfinite, metrics.values())):
            raise self._diverged("the validation loss is not finite")
        if self.best:
            self.best.offer(self.progress.step, metrics)
        if metrics:
            self._log(**metrics, **labels)
            figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self.run.say(f"Step {self.progress.step}: {figures}")
        return metrics

    def _check_final_weights(self, batch: Sequence[Any]) -> None:
        """No later step would show that the last update broke them."""
        with self._evaluating():
            loss = self.updater.loss(batch[:1]) if len(batch) else 0
        if not math.isfinite(loss):
            raise self._diverged(f"the final loss is {loss}")
        if not self.updater.has_updated():
            raise InputError(
                f"all {self.progress.step} steps overflowed in fp16 and were skipped, so nothing "
                "was learnt; allow more steps, or pass --dtype fp32"
            )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.task.model.eval()
        try:
            with torch.no_grad(), autocast(self.settings.device, self.settings.dtype):
                yield
        except FloatingPointError as error:
            raise self._diverged(str(error)) from None
        self.task.model.train()

    def _save(self) -> None:
        run, settings, updater = self.run, self.settings, self.updater
        if self.saved_step == self.progress.step:
            return
        if not all(parameter.isfinite().all() for parameter in updater.parameters):
            raise self._diverged("the weights are not finite")
        if run.is_main:
            self._read_clock()
            extras = {"loss_scaler": updater.scaler.state_dict(), "identity": run.identity}
            state = asdict(self.progress) | extras
            checkpoints.save(run.folder, state, self.task.save, self.task.model, updater.optimizer)
            checkpoints.prune(run.folder, settings.save_every, settings.average)
        self.saved_step = self.progress.step

    def _diverged(self, symptom: str, step: int | None = None) -> InputError:
        self.run.note_divergence(self.last_finite_step)
        return InputError(
            f"training diverged at step {step or self.progress.step}: {symptom}. Earlier "
            "checkpoints are intact; add --resume, with a lower --learning-rate or a longer "
            "--warmup-steps"
        )
