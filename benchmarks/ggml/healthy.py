"""Healthy builds get no false alarm: `python -m benchmarks.ggml.healthy SPEC... [--only ARCHITECTURE]`."""

import argparse
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.ggml.models import ARCHITECTURES, write
from ulpine.api import llamas
from ulpine.judge.options import Options
from ulpine.judge.results import ALLOWABLE
from ulpine.targets.ggml.runtime import Runtime

FORMATS = ["q4_K", "q8_0", "f16", "q6_K", "q4_0", "q5_K", "bf16", "q4_1", "q3_K", "iq4_nl", "q2_K", "mxfp4", "f32"]
FORMATS += ["q5_0", "iq4_xs", "q5_1", "iq3_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--only", action="append", choices=ARCHITECTURES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the models, which later runs reuse")
    parser.add_argument("--formats", default=",".join(FORMATS), help="fewer spare lavapipe minutes of compiling")
    arguments = parser.parse_args()
    counts, formats = Counter(), arguments.formats.split(",")
    with tempfile.TemporaryDirectory() as scratch, closing(Runtime(arguments.specs[0])) as runtime:
        for number, name in enumerate(ARCHITECTURES):
            if arguments.only and name not in arguments.only:
                continue
            path, first = (
                (arguments.keep or Path(scratch)) / f"{name}-{arguments.seed}.gguf",
                5 * number + arguments.seed,
            )
            if not path.exists():
                write(path, name, [formats[(first + n) % len(formats)] for n in range(7)], runtime, arguments.seed)
            options = Options(seed=arguments.seed, allow=frozenset(ALLOWABLE))
            for result in llamas.check([path], arguments.specs, [], arguments.tokens, options, None, {}).results:
                kinds = sorted({finding.kind for finding in result.findings})
                counts[result.verdict] += 1
                print(
                    f"{name:9} {result.backend}: {result.verdict} {kinds}, {result.judged} of {len(result.nodes)},"
                    f" sensitivity {result.sensitivity}, {result.seconds:.1f} s",
                    flush=True,
                )
                for finding in (finding for finding in result.findings if finding.verdict != "imprecise"):
                    print(
                        "   ", finding.nodes[:3], [p.op for p in finding.places[:3]], finding.cause, *finding.evidence
                    )
    print(dict(counts))


if __name__ == "__main__":
    main()
