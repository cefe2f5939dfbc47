"""A `torch.nn.Module` as a model to check: its export, and what the module itself computes, to hold that to."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from typing import Any

import onnx
import torch

from ulpine.changes.exports.calls import Call, Subject, plainly, second_call
from ulpine.changes.exports.findings import located
from ulpine.changes.exports.sizes import Axis, axes_of, name_of, open_axes
from ulpine.changes.exports.wrapping import as_in_graph, as_tensor, by_path, mapped, reason
from ulpine.errors import NoReferenceError, UsageError
from ulpine.explain.agreement import measure
from ulpine.explain.effect import effect_line
from ulpine.graph.evaluate import evaluate
from ulpine.graph.given import fits, shape_text
from ulpine.graph.load import load_model
from ulpine.graph.model import Graph
from ulpine.graph.samples import Sample
from ulpine.judge.results import PRECEDENCE, Finding, Result
from ulpine.numerics.formats import Array

_AUDIT = "To judge that, run the program under `ulpine audit`, or in `with ulpine.audit():`."
_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Export:
    """Only copies are run, so the module, the example and PyTorch's generator stay as they were."""

    def __init__(self, module: Any, example: Any, dynamic_shapes: Any = None, dynamo: bool | None = None) -> None:
        """`example` is the one argument of `forward`, a tuple or list of its arguments, or a dict of them."""
        self._findings = list(_left_out(module))
        module = getattr(module, "_orig_mod", module)
        name = type(module).__name__
        if example is None:
            raise UsageError(f"{name} cannot be exported without example inputs; pass them as `inputs`.")
        declared = open_axes(
            module, example if hasattr(dynamic_shapes, "dynamic_shapes") else mapped(example, as_tensor), dynamic_shapes
        )
        arguments = mapped(example, as_tensor)
        inputs = by_path(arguments, "input")
        if not inputs:
            raise UsageError(f"The example inputs hold no tensor; pass what {name}'s forward takes as `inputs`.")
        self._subject, self._names = Subject(module, arguments), list(inputs)
        first = Call("the example", list(inputs.values()))
        self._subject.fresh()  # which may not be possible
        try:
            outputs = self._subject.outputs(first)
        except Exception as error:
            raise UsageError(f"{name} fails on the CPU with these inputs ({reason(error)}); pass others.") from error
        if not outputs:
            raise UsageError(f"{name} returns no tensor; wrap it in a module that returns those to check.")
        graph, how = self._exported(name, first.inputs, list(outputs), declared, dynamo)
        self.graph = replace(graph, name=name)
        self._notes = [f"Exported by {how}, and held to the module's own outputs on the CPU."]
        if any(part.training for part in module.modules()):
            self._notes.append("The module is in training mode. A copy of it was checked in evaluation mode.")
        self.samples: list[Sample] = []
        self._calls: dict[str, Call] = {}
        self._answers: dict[str, dict[str, Array]] = {}
        self._untried: list[str] = []
        self._add(first, outputs)
        if not self._try(second_call(first.inputs, is_traced="dynamo=False" in how)):
            self._untried.append("a second call: the module fails on it")
        for axis in axes_of(declared, self._names, self.graph):
            self._try_sizes(axis, first.inputs)

    def told(self, result: Result) -> Result:
        """The judge's result on the export, with each departure at its place."""
        departures = [one for one in result.findings if (one.verdict, one.kind) == ("model-fault", "expected")]
        findings = [one for one in result.findings if one not in departures]
        findings += [*map(self._located, departures[:1]), *self._findings]
        return replace(
            result,
            effect=self._effect() if departures else result.effect,
            findings=tuple(sorted(findings, key=lambda finding: PRECEDENCE.index(finding.verdict))),
            notes=(*result.notes, *self._notes),
            untried=(*result.untried, *self._untried),
        )

    def _effect(self) -> str:
        runs = ((one, evaluate(self.graph, self._feed(self._calls[one.name]))) for one in self.samples)
        return effect_line([measure(one.name, got, self._answers[one.name]) for one, got in runs], "the module")

    def _feed(self, call: Call) -> dict[str, Array]:
        inputs = dict(zip(self._names, call.inputs, strict=True))
        return {port.name: as_in_graph(inputs[port.name]) for port in self.graph.inputs}

    def _located(self, finding: Finding) -> Finding:
        call = self._calls[finding.sample or self.samples[0].name]
        return located(finding, self._subject, call, self.graph, self._feed(call))

    def _add(self, call: Call, outputs: dict[str, Any]) -> None:
        expected = {port.name: as_in_graph(x) for port, x in zip(self.graph.outputs, outputs.values(), strict=True)}
        self._calls[call.name], self._answers[call.name] = call, expected
        self.samples.append(Sample(call.name, self._feed(call), expected))

    def _try(self, call: Call, axis: Axis | None = None) -> bool:
        """Tells whether the module takes these inputs."""
        try:
            outputs = self._subject.outputs(call)
        except Exception:
            return False
        feed = self._feed(call)
        fault = Finding("model-fault", "expected", (), "", sample=call.name)
        if len(outputs) != len(self.graph.outputs):
            why = f"the module gives {len(outputs)} tensors, and the export {len(self.graph.outputs)}"
            self._findings.append(replace(fault, cause=why))
        elif axis and (port := next((p for p in self.graph.inputs if not fits(feed[p.name].shape, p)), None)):
            why = f"the export fixes {port.name} at {shape_text(port.shape or ())}"
            if axis.may_be_fixed:
                self._untried.append(f"{call.name}: {why}")
            elif not any(finding.cause.startswith(why) for finding in self._findings):
                self._findings.append(replace(fault, cause=f"{why}, though {axis.name} was declared open"))
        elif axis and _rejects(self.graph, feed):
            if not any(finding.places for finding in self._findings):
                self._findings.append(located(fault, self._subject, call, self.graph, feed))
        else:
            self._add(call, outputs)
        return True

    def _try_sizes(self, axis: Axis, example: Sequence[Any]) -> None:
        taken = [
            any(self._try(Call(f"{axis.name} = {size}", inputs), axis) for size, inputs in alternatives)
            for alternatives in axis.resized(example)
        ]
        if not any(taken):
            why = f"no other size of {axis.name} was found that the module takes; check it again with such inputs"
            self._findings.append(Finding("undecided", "unchecked", (), why))

    def _exported(
        self,
        name: str,
        example: Sequence[Any],
        outputs: list[str],
        declared: Sequence[dict[int, Any]],
        dynamo: bool | None,
    ) -> tuple[Graph, str]:
        """By PyTorch's default exporter, or else by its older one, which follows a branch on a tensor's value."""
        names = {"input_names": self._names, "output_names": outputs}

        def newer() -> Any:
            shapes = {"dynamic_shapes": (tuple(axes or None for axes in declared),)} if any(declared) else {}
            tensors = tuple(x.clone() for x in example)
            return torch.onnx.export(
                self._subject.fresh(), tensors, dynamo=True, verbose=False, **names, **shapes
            ).model_proto

        def older() -> Any:
            flat, tensors, file = self._subject.fresh(), tuple(x.clone() for x in example), io.BytesIO()
            if any(isinstance(part, torch.jit.ScriptModule) for part in flat.modules()):
                flat = torch.jit.trace(flat, tensors, check_trace=False)  # the exporter cannot enter one by itself
            axes = {
                path: {axis: name_of(dim) or f"{path}.{axis}" for axis, dim in own.items()}
                for path, own in zip(self._names, declared, strict=True)
            }
            torch.onnx.export(flat, tensors, file, dynamo=False, dynamic_axes=axes, **names)
            model = onnx.load_from_string(file.getvalue())
            for node in model.graph.node:  # as the user's own export names them
                node.name = node.name.replace("/module/", "/", 1)
            return model

        failures: list[str] = []
        for is_newer in (True, False) if dynamo is None else (dynamo,):
            try:
                with _quietly(), plainly(is_exported=True):
                    model = newer() if is_newer else older()
            except Exception as error:
                failures.append(("" if is_newer else "with dynamo=False: ") + reason(error))
                continue
            since = f", since the default failed ({failures[0]})" if failures else ""
            return load_model(model), "torch.onnx.export" + ("" if is_newer else f" with dynamo=False{since}")
        raise UsageError(
            f"PyTorch cannot export {name} ({'; '.join(failures)}); check a part of it that can be exported."
        )


def _rejects(graph: Graph, feed: dict[str, Array]) -> bool:
    """Whether a node refuses its operands, as against being unknown."""
    try:
        evaluate(graph, feed)
    except NoReferenceError as error:
        return error.__cause__ is not None and error.__cause__.__cause__ is not None
    return False


def _left_out(module: Any) -> Iterator[Finding]:
    """What changes the module's numbers in the user's program, and is no part of an export."""
    if any(map(torch.is_autocast_enabled, _DEVICES)):
        yield Finding(
            "undecided", "unchecked", (), f"Autocast is active, but the module was checked without it. {_AUDIT}"
        )
    if any(
        hasattr(part, "_orig_mod") or part._compiled_call_impl or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in module.modules()
        if not isinstance(part, torch.jit.ScriptModule)
    ):
        yield Finding("undecided", "unchecked", (), f"It uses torch.compile, but was checked uncompiled. {_AUDIT}")


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn, log and print at length about what the check is going to settle."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
