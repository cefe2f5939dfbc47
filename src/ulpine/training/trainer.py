"""`Trainer`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Self

import numpy as np

from ulpine.api.arguments import listed, require_usable
from ulpine.api.targets import require_target
from ulpine.backends import Backend, Identity, open_program
from ulpine.backends.protocol import Loop
from ulpine.errors import UsageError
from ulpine.graph.load import ModelSource, load_model
from ulpine.graph.loop import HostLoop
from ulpine.graph.model import Graph, Port
from ulpine.numerics.formats import Array
from ulpine.paths import user_path
from ulpine.training import checkpoint as checkpoints
from ulpine.training.audit import InProcess
from ulpine.training.auditor import Auditor
from ulpine.training.batches import Batch, Data, Feeds, fitted
from ulpine.training.checkpoint import Snapshot
from ulpine.training.course import Course
from ulpine.training.export import metadata_of, serialised
from ulpine.training.guard import Guard, Sentry
from ulpine.training.optimisers import AdamW, Optimiser
from ulpine.training.step import Arrays, make_step
from ulpine.training.watch import Watch

_ADAMW, _GUARD = AdamW(), Guard()


class Trainer:
    """Trains the float32 weights of an ONNX model. Close it, or use it in a `with`, to end the guard's process.

    Args:
        model: a path, an `hf://` address, an `onnx.ModelProto` or its bytes.
        loss: "cross-entropy" (classes on the last axis), "binary-cross-entropy" (on logits) or "mse", between the
            first output and the batch's "target"; or the name of an output that is the loss already.
        on: a backend as `--on` takes it, or a `Backend`.
        checkpoint: a safetensors file for each state that passes the guard. If it exists, training resumes from it.
        guard: None trains without one.
        parameters: the weights to train. By default all finite float ones with an axis, but batch norms' statistics.
        seed: of the dropout masks.
    """

    def __init__(
        self,
        model: ModelSource,
        loss: str = "cross-entropy",
        optimiser: Optimiser = _ADAMW,
        *,
        on: str | Backend = "wgpu",
        checkpoint: str | os.PathLike[str] | None = None,
        guard: Guard | None = _GUARD,
        parameters: str | Iterable[str] | None = None,
        seed: int = 0,
    ) -> None:
        require_usable(seed, None)
        if not isinstance(optimiser, Optimiser):
            raise UsageError(f"{optimiser!r} is not an optimiser; pass one such as AdamW(1e-3) or SGD(0.01).")
        if guard and not isinstance(guard, Guard):
            raise UsageError(f"{guard!r} is not a guard; pass Guard(...), or None to train without one.")
        chosen = None if parameters is None else listed(parameters)
        self._source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._path = None if checkpoint is None else self._target(checkpoint)
        auditor = Auditor(on) if guard and isinstance(on, str) else None  # first, to start while the graph is built
        spec = on if isinstance(on, str) else on.spec
        self._step = make_step(load_model(model), loss, optimiser, chosen, int(seed), spec)
        self._metadata = metadata_of(model)
        self._good = Snapshot(0, self._step.first_state(), Watch())
        if self._path and self._path.exists():
            self._good = checkpoints.load(self._path, self._step)
        self._backend = InProcess(on, self._step.graph) if isinstance(on, str) else on
        self._loop = self._new_loop()
        self._sentry = Sentry(guard, self._step.graph, self._backend, self._new_loop, auditor) if guard else None
        self._predictor: Callable[[Arrays], Arrays] | None = None
        self._is_fitting = False

    def _target(self, path: str | os.PathLike[str]) -> Path:
        target = user_path(path)
        require_target(target, [self._source])
        return target

    def _new_loop(self) -> Loop:
        backend, step = self._backend, self._step
        if isinstance(backend, InProcess):
            return backend.program(step.graph).loop(step.carried)
        return HostLoop(self._runner(step.graph), step.carried)

    def _runner(self, graph: Graph) -> Callable[[Arrays], Arrays]:
        backend = self._backend
        if isinstance(backend, InProcess):
            return open_program(backend.spec, graph).run
        return lambda feed: backend.run(graph, feed).outputs[0]

    @property
    def step(self) -> int:
        """How many steps led to the last good state."""
        return self._good.step

    @property
    def identity(self) -> Identity:
        """The runtime, version, device and driver that really run."""
        return self._backend.identity()

    @property
    def audits(self) -> int:
        """How many steps the guard has audited."""
        return self._sentry.audits if self._sentry else 0

    @property
    def weights(self) -> dict[str, Array]:
        """The parameters and batch norm statistics of the last good state."""
        return {name: array.copy() for name, array in self._step.weights(self._good.state).items()}

    def fit(
        self,
        batches: Data,
        steps: int | None = None,
        *,
        save_every: int | None = None,
        progress: Callable[[int, float], None] | None = None,
    ) -> list[float]:
        """Trains, and gives each step's loss. Raises `Alarm`. After any failure the trainer is at the last good state.

        Args:
            batches: a function from a step's number to its batch, such as `Batches`; or the batches of the next steps.
            steps: the number of the step at which to stop, counting those of earlier calls and runs.
            save_every: steps between states that are audited and saved in any case. The last state always is.
            progress: told each step's number and loss. Steps run in rounds, so training may be a little further on.
        """
        if steps is not None and not (isinstance(steps, Integral) and steps >= 0):
            raise UsageError(f"Training cannot stop at step {steps!r}; give a whole number that is not negative.")
        if save_every is not None and save_every < 1:
            raise UsageError(f"States cannot be saved every {save_every} steps; choose at least 1.")
        if self._is_fitting:
            raise UsageError("`fit` was called from within `fit`; let the first call end.")
        feeds = Feeds(self._step, batches, self.step + 1, steps)
        self._loop.load(self._good.state)
        course = Course(self._step, self._loop, feeds, self._good, self._sentry, self._keep, save_every)
        self._is_fitting = True
        try:
            return course.run(progress)
        finally:
            self._is_fitting = False

    def _keep(self, snapshot: Snapshot) -> None:
        self._good = snapshot
        if self._path:
            checkpoints.save(self._path, self._step, snapshot)

    def predict(self, inputs: Batch) -> dict[str, Array]:
        """The model's outputs, with stored statistics and no dropout. Within `fit` it uses the newest weights."""
        model = self._step.model
        weights = self._step.weights(self._loop.state() if self._is_fitting else self._good.state)
        if self._predictor is None:
            ports = (*model.inputs, *(Port.like(*item) for item in weights.items()))
            fixed = {name: weight for name, weight in model.weights.items() if name not in weights}
            self._predictor = self._runner(replace(model, inputs=ports, weights=fixed))
        feed = {name: np.ascontiguousarray(x) for name, x in fitted(model.inputs, inputs, "The input").items()}
        return dict(self._predictor(feed | weights))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, ready for inference, with the weights of the last good state."""
        target, model = self._target(path), self._step.model
        if self._path and target.resolve() == self._path.resolve():
            raise UsageError(f"{target} is the checkpoint; export to another file.")
        trained = replace(model, weights={**model.weights, **self.weights})
        checkpoints.write_whole(target, serialised(trained, self._metadata))

    def close(self) -> None:
        if self._sentry:
            self._sentry.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
