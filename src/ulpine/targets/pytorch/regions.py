"""Catching each call of a compiled region, and of its backward pass, without changing the code that runs."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import CleanupManager
from torch.utils._python_dispatch import _disable_current_modes

from ulpine.errors import NoReferenceError
from ulpine.judge.results import Place
from ulpine.ops.aten.interpreter import storage_of
from ulpine.ops.aten.schema import Tensor, listed, mapped
from ulpine.targets.pytorch.compiled import SUBJECT, Delivered, Region, Replay
from ulpine.targets.pytorch.guard import contained
from ulpine.targets.pytorch.reduction import Compiler
from ulpine.targets.pytorch.tensors import copy_of, frozen, random_streams, random_streams_kept, tensors_in, thawed
from ulpine.targets.pytorch.watch import Watch, current_watch


@contextmanager
def regions_caught() -> Iterator[None]:
    """Every region, compiled earlier or in here, gets a wrapper that does nothing unless a `Watch` is on."""
    compile_graph = OutputGraph.call_user_compiler

    def catching(self: Any, module: Any, inputs: Any) -> Any:
        graph, compiler = copy.deepcopy(module.graph), Compiler.of(module, self.compiler_fn)
        return _wrapped(compile_graph(self, module, inputs), Region(module, graph, compiler))

    _wrap_earlier()
    OutputGraph.call_user_compiler = catching
    try:
        yield
    finally:
        OutputGraph.call_user_compiler = compile_graph


def _wrap_earlier() -> None:
    """Dynamo keeps each as a global of the function that it came from, under a name that its graph records."""
    hooks = [hook for hooks in CleanupManager.instance.values.values() for hook in hooks]
    earlier = [
        h for h in hooks if h.name.startswith("__compiled_fn") and not hasattr(h.scope.get(h.name), "is_audited")
    ]
    found = (x for x in (gc.get_objects() if earlier else ()) if issubclass(type(x), torch.fx.GraphModule))
    modules = {
        module.meta["backend_id"]: module
        for module in found
        if "_param_name_to_source" in vars(module) and "backend_id" in module.meta
    }
    for hook in (hook for hook in earlier if hook.name in hook.scope):
        module = modules.get(hook.name)
        region = None if module is None else Region(module, module.graph, Compiler.of(module, None))
        hook.scope[hook.name] = torch._dynamo.disable(_wrapped(hook.scope[hook.name], region))


def _wrapped(compiled: Callable[..., Any], region: Region | None) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if (watch := current_watch()) is None:
            return compiled(*args)
        with _disable_current_modes():
            return _audited(compiled, region, watch, args)

    call.is_audited = True  # type: ignore[attr-defined]
    return call


def _audited(compiled: Callable[..., Any], region: Region | None, watch: Watch, args: Sequence[Any]) -> Any:
    journal, call = watch.journal, None
    places = [journal.place("torch.compile", watch.sites.here())]
    with contained(journal, places, SUBJECT):
        if region is None:
            raise NoReferenceError("it was compiled before the audit began, and its graph is gone")
        call = _RegionCall(region, watch, args, places)
    returned = compiled(*args)
    journal.tally["compiled call"] += 1
    with contained(journal, places, SUBJECT):
        if call and region:
            call.judge([*tensors_in(args), *region.held().values()], listed(returned))
    return returned


class _RegionCall:
    """It lives as long as the region's autograd node, and so must hold no tensor that leads to that node."""

    def __init__(self, region: Region, watch: Watch, args: Sequence[Any], places: Sequence[Place]) -> None:
        self._watch, self._places = watch, places
        held = region.held()
        real = [*tensors_in(args), *held.values()]
        self._devices = {x.device for x in real} | {torch.device("cuda", at) for at in _used_gpus()}
        self._streams, self._grad_mode = random_streams(self._devices), torch.is_grad_enabled()
        with torch.no_grad():
            self._copies = thawed(frozen(real))
        self._replay = Replay(region, watch, self._copies)
        self._edges = [_edge(x) if x.requires_grad and self._grad_mode else None for x in real]
        self._leaves = [
            copied.detach().requires_grad_() if edge else None
            for copied, edge in zip(self._copies, self._edges, strict=True)
        ]
        for x, copied in zip(real, self._copies, strict=True):
            watch.nonfinite.hand_over(x, self._replay.nonfinite, copied)
        watch.nonfinite.used(real)
        # An input that is no leaf may be written in place.
        self._inputs = [
            copied if leaf is None else leaf if x.is_leaf else _Alias.apply(leaf)
            for x, copied, leaf in zip(real, self._copies, self._leaves, strict=True)
        ]
        fresh = iter(self._inputs)
        self._args = mapped(list(args), torch.Tensor, lambda _: next(fresh))
        self._held = dict(zip(held, fresh, strict=True))
        self._outputs: dict[int, Tensor] = {}  # by their number at the region's autograd node

    def judge(self, inputs: Sequence[Tensor], results: Sequence[Any]) -> None:
        with random_streams_kept(self._devices), torch.set_grad_enabled(self._grad_mode):
            self._streams()
            eager = self._replay.forward(self._args, self._held)
        pairs = [(f"result {at}", *pair) for at, pair in enumerate(zip(results, eager, strict=True))]
        pairs += [
            (f"the new value of input {at}", *pair) for at, pair in enumerate(zip(inputs, self._inputs, strict=True))
        ]
        tensors = [(what, real, own) for what, real, own in pairs if isinstance(real, torch.Tensor)]
        delivered = [Delivered(what, real, copy_of(real), own) for what, real, own in tensors]
        self._replay.judge(delivered)
        given = {storage_of(real) for real in inputs}, {storage_of(own) for own in self._inputs}
        for one in delivered:
            if one.got.size and storage_of(one.real) in given[0] and storage_of(one.eager) not in given[1]:
                self._replay.misdelivered(one, "shares its memory with an input, so that a write to one changes both")
        self._follow_gradients([(real, own) for _, real, own in tensors])

    def _follow_gradients(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """A result may be a view of what the region's node gives, and a mutated input is a copy of it."""
        nodes = set()
        for real, own in pairs:
            if real._base is not None and own._base is not None and not _is_compiled(real.grad_fn):
                real, own = real._base, own._base
            node, number = real.grad_fn, real.output_nr
            if node is not None and node.name().endswith("CopyBackwards"):
                node, number = node.next_functions[1]
            if _is_compiled(node) and (node, number) not in self._edges and own.requires_grad:
                self._outputs[number] = own
                nodes.add(node)
        for node in nodes:
            leaves = {edge: leaf for edge, leaf in zip(self._edges, self._leaves, strict=True) if edge}
            ordered, stack = [leaves.get(edge) for edge in node.next_functions], ExitStack()
            cotangents: list[Any] = []
            node.register_prehook(partial(self._before_backward, stack, cotangents))
            node.register_hook(partial(self._after_backward, stack, cotangents, ordered))
        self._edges = []

    @torch._dynamo.disable  # type: ignore[untyped-decorator]
    def _before_backward(self, stack: ExitStack, kept: list[Any], cotangents: Sequence[Tensor | None]) -> None:
        kept.clear()
        if current_watch() is self._watch:
            stack.enter_context(_disable_current_modes())
            with contained(self._watch.journal, self._places, SUBJECT):
                kept.append({at: (x, *thawed(frozen([x]))) for at, x in enumerate(cotangents) if x is not None})

    @torch._dynamo.disable  # type: ignore[untyped-decorator]
    def _after_backward(self, stack: ExitStack, kept: list[Any], leaves: Sequence[Any], gradients: Any, _: Any) -> None:
        with stack, contained(self._watch.journal, self._places, SUBJECT):
            for cotangents in kept:
                self._watch.journal.tally["compiled backward call"] += 1
                self._judge_gradients(cotangents, leaves, gradients)
        kept.clear()

    def _judge_gradients(self, cotangents: dict[int, Any], leaves: Sequence[Any], gradients: Sequence[Any]) -> None:
        given = [(leaf, real) for leaf, real in zip(leaves, gradients, strict=True) if real is not None]
        if not cotangents.keys() <= self._outputs.keys() or any(leaf is None for leaf, _ in given):
            raise NoReferenceError("its gradients could not be matched with its inputs and results")
        for real, copied in cotangents.values():
            self._watch.nonfinite.hand_over(real, self._replay.nonfinite, copied)
            self._watch.nonfinite.used([real])
        outputs, copies = [self._outputs[at] for at in cotangents], [copied for _, copied in cotangents.values()]
        with random_streams_kept(self._devices):
            eager = self._replay.backward(outputs, copies, [leaf for leaf, _ in given]) if given and outputs else ()
        self._replay.judge(
            [
                Delivered("a gradient", real, copy_of(real), torch.zeros_like(real) if own is None else own)
                for (_, real), own in zip(given, eager, strict=False)
            ]
        )


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """The same storage, as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def _edge(x: Tensor) -> tuple[Any, int]:
    edge = torch.autograd.graph.get_gradient_edge(x)
    return edge.node, edge.output_nr


def _is_compiled(node: Any) -> bool:
    return node is not None and bool(node.name() == "CompiledFunctionBackward")


def _used_gpus() -> range:
    return (
        range(torch.cuda.current_device(), torch.cuda.current_device() + 1) if torch.cuda.is_initialized() else range(0)
    )
