"""Judging one GGUF model on one device: run it untouched, trace it, judge each node, then the fused windows."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from ulpine.errors import BackendError, UsageError
from ulpine.explain.findings import result_of
from ulpine.judge.checks.outcome import Outcome
from ulpine.judge.context import Context
from ulpine.judge.faults import Fault, cause
from ulpine.judge.options import Options
from ulpine.judge.pipeline import Judgement
from ulpine.judge.record import NodeCheck
from ulpine.judge.results import ALLOWABLE, Finding, Result
from ulpine.targets.ggml.answers import output_nodes, with_answer
from ulpine.targets.ggml.capture import Answer, Script
from ulpine.targets.ggml.dataflow import Dataflow
from ulpine.targets.ggml.file import File
from ulpine.targets.ggml.findings import Finisher, crash_of, needs_whole_run, remedy_text
from ulpine.targets.ggml.float64 import run_in_float64
from ulpine.targets.ggml.fusions import check_windows, stops_of, windows_of
from ulpine.targets.ggml.recording import Recording
from ulpine.targets.ggml.runs import Runs, check_repeats, is_identical
from ulpine.targets.ggml.runtime import Runtime
from ulpine.targets.ggml.screen import screen
from ulpine.targets.ggml.summary import summarised
from ulpine.targets.ggml.verdicts import check_finite, context_of, refitted, settle
from ulpine.waiting import finished

_MADE_TOKENS = 32  # as many as make ggml choose its kernels for batches


@dataclass(frozen=True)
class Task:
    name: str
    file: File
    prompt: str | None
    steps: int


def examine(task: Task, runtime: Runtime, options: Options) -> Result:
    start = time.perf_counter()
    result = _with_cures(_checked(task, runtime, options), task, runtime, options)
    return replace(result, seconds=time.perf_counter() - start)


def _checked(task: Task, runtime: Runtime, options: Options) -> Result:
    blank = Result(task.name, runtime.spec, None, (), ())
    # NaN and overflow are evidence here, not accidents. The screen has threads of its own.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"), ExitStack() as opened:
        try:
            blank = replace(blank, identity=runtime.identity())
            return _examine(blank, task, runtime, options, opened)
        except BackendError as error:
            return replace(blank, findings=(Finding("undecided", "backend", (), str(error)),))


def _examine(blank: Result, task: Task, runtime: Runtime, options: Options, opened: ExitStack) -> Result:
    options.progress(f"running on {runtime.spec}", 0, 0)
    runs = Runs(runtime, task.file)
    ids, phrase = _prompt(runs, task, options.seed)
    script = Script(ids, task.steps)
    untouched = runs.attempt(script)
    if isinstance(untouched, Answer):
        script = replace(script, tokens=untouched.tokens)
    options.progress("tracing", 0, 0)
    recording, traced = runs.trace(script)
    flow, is_cancelled = Dataflow(recording), list[bool]()
    outputs = output_nodes(recording, traced) if isinstance(traced, Answer) else []
    follower = opened.enter_context(ThreadPoolExecutor(1))
    opened.callback(is_cancelled.append, True)
    exact = follower.submit(run_in_float64, flow, outputs, is_cancelled) if outputs else None
    judgement = _judge(runtime, task.name, flow, runs, script, untouched, traced, replace(options, show=()))
    finish = partial(Finisher(runtime, opened).finish, judgement.context)
    result = result_of(replace(blank, inputs=(phrase,), backend_runs=runs.count), judgement, {}, finish)
    result = summarised(result, judgement.context.trace, flow, options.show)
    if not isinstance(untouched, Answer):
        return result
    options.progress("running in float64", 0, 0)
    right = finished(exact).result() if exact else None
    return with_answer(result, task.prompt or "", untouched, right, outputs, runs.pieces)


def _judge(
    runtime: Runtime,
    name: str,
    flow: Dataflow,
    runs: Runs,
    script: Script,
    untouched: Answer | BackendError,
    traced: Answer | BackendError,
    options: Options,
) -> Judgement:
    context, outcome = _judge_nodes(runtime, name, flow.recording, options)
    repeats = None
    if isinstance(traced, BackendError):
        outcome += Outcome.of(_crash(context, traced, flow.recording.is_cut_short))
    elif isinstance(untouched, BackendError):
        outcome += Outcome.of(Fault("undecided", "backend", (), cause("untouched-refused", why=str(untouched))))
    else:
        try:
            fused, twin = _judge_fusions(context, flow, runs, script, outcome, untouched, traced)
            unstable, repeats = check_repeats(runs, script, untouched, twin, traced, options.repeat)
            outcome += fused if fused.guilty or outcome.guilty else fused + unstable
        except BackendError as error:
            outcome += Outcome.of(_crash(context, error, is_at_a_node=False))
        if traced.has_logits and not output_nodes(flow.recording, traced):
            why = cause("outputs-unjudged", why="the logits that llama.cpp hands out are not the result of any node")
            outcome += Outcome.of(Fault("undecided", "unjudged", (), why))
        outcome += check_finite(context.trace, outcome, all(np.isfinite(x).all() for x in traced.outputs))
    return Judgement(context, outcome, {}, repeats)


def _prompt(runs: Runs, task: Task, seed: int) -> tuple[list[int], str]:
    """The token ids, and a phrase on where they come from."""
    if task.prompt is not None and runs.has_tokenizer:
        ids, is_chat = runs.tokenize(task.prompt)
        phrase = f"{len(ids):,} tokens of the prompt" + ", in the model's chat template" * is_chat
        if not ids:
            raise UsageError("The prompt has no tokens; give some text, or leave it out to have tokens made.")
    else:
        ids = np.random.default_rng(seed).integers(runs.vocabulary_size, size=_MADE_TOKENS).tolist()
        phrase = f"{len(ids)} token ids, made from seed {seed}" + ", since the file has no tokenizer" * bool(
            task.prompt
        )
    longest = task.file.setting("context_length")
    if isinstance(longest, int) and len(ids) + task.steps > longest > 0:
        raise UsageError(
            f"The prompt and its steps take {len(ids) + task.steps:,} tokens; the model holds {longest:,}."
        )
    return ids, phrase


def _judge_nodes(runtime: Runtime, name: str, recording: Recording, options: Options) -> tuple[Context, Outcome]:
    count = len(recording.nodes) - recording.is_cut_short
    trace = recording.trace(name, recording.nodes)
    ran = replace(trace, model=replace(trace.model, graph=replace(trace.graph, nodes=trace.graph.nodes[:count])))
    screened = list(refitted(ran, screen(ran, recording.shared_weights[:count], options.progress)))
    nodes = [*(one.node for one in screened), *recording.nodes[count:]]
    context, outcome = settle(context_of(runtime, recording.trace(name, nodes), options), screened)
    return context, outcome + Outcome(nodes=dict.fromkeys(nodes[count:], NodeCheck("unknown")))


def _judge_fusions(
    context: Context, flow: Dataflow, runs: Runs, script: Script, known: Outcome, untouched: Answer, traced: Answer
) -> tuple[Outcome, Answer]:
    """Also gives the run that should be the untouched one bit for bit, if the windows leave every fusion whole."""
    if is_identical(untouched, traced) and not context.options.thorough:
        return Outcome(), traced
    context.options.progress("running fused", 0, 0)
    windows = windows_of(flow)
    stops = stops_of(flow, windows)
    unsettled = {node for node, check in known.nodes.items() if check.outcome != "passed"}
    outcome = check_windows(context, flow, windows, runs.changes(replace(script, stops=stops)), unsettled)
    return outcome, runs.run(replace(script, stops=dict.fromkeys(stops, ())))


def _crash(context: Context, error: BackendError, is_at_a_node: bool) -> Fault:
    fault = Fault("undecided", "backend", (), cause("refused", why=str(error)))
    if not is_at_a_node:
        return fault
    node = context.trace.graph.nodes[-1]
    alone = context.trace.cut([node])
    if type(context.target.replay(alone)) is not type(error):
        return replace(fault, nodes=(node,))
    return replace(fault, nodes=(node,), evidence=(cause("fails-alone"),), failure=crash_of(alone))


def _with_cures(result: Result, task: Task, runtime: Runtime, options: Options) -> Result:
    """Settings that change the graph or its schedule. Only a whole check can show that one of them helps."""
    quiet = replace(options, out=None, show=(), allow=frozenset(ALLOWABLE))
    for remedy in (runtime.without_flash_attention(), *runtime.remedies(of_schedule=True)) if result.inputs else ():
        left = [finding for finding in result.findings if needs_whole_run(finding, remedy)]
        if left and remedy.spec != runtime.spec:
            runtime.rest()
            with suppress(UsageError), runtime.beside(remedy.spec) as other:
                if _checked(task, other, quiet).exit_code == 0:
                    cured = (replace(f, workaround=remedy_text(remedy)) if f in left else f for f in result.findings)
                    return replace(result, findings=tuple(cured))
    return result
