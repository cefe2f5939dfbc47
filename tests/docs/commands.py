"""Command lines as the docs write them: running one, or only checking that it could be run."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import click
from click.testing import CliRunner

from tests.docs.pages import ROOT
from ulpine.backends.spec import parse
from ulpine.cli import app

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@dataclass(frozen=True)
class Command:
    variables: dict
    words: list
    code: int  # 0, unless a comment says `# exits N`

    @classmethod
    def of(cls, line):
        words = shlex.split(line, comments=True)
        settings = list(takewhile(lambda word: re.match(r"[A-Z_]+=", word), words))
        stated = re.search(r"#.*\bexits (\d+)", line)
        variables = dict(setting.split("=", 1) for setting in settings)
        return cls(variables, words[len(settings) :], int(stated[1]) if stated else 0)


def commands_of(text):
    commands = map(Command.of, text.replace("\\\n", " ").splitlines())
    return [command for command in commands if command.words]


def run(command):
    """The exit code and the output. Ulpine runs in this process, which saves a second each time."""
    program, *arguments = command.words
    if program == "ulpine":
        done = CliRunner(env=command.variables).invoke(app, arguments, catch_exceptions=False)
        return done.exit_code, done.output
    start = {"python": [sys.executable], "pytest": [sys.executable, "-m", "pytest"]}[program]
    done = subprocess.run(
        [*start, *arguments],
        env=os.environ | command.variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    return done.returncode, done.stdout


def require_valid(command):
    """Fails if the command names an option, a script, a target or an extra of ours that does not exist."""
    program, *arguments = command.words
    if check := _CHECKS.get(Path(program).name):
        check(arguments)


def _ulpine(arguments):
    if not arguments or arguments[0].startswith("-"):
        return
    name, *rest = arguments
    assert name in app.commands
    command = app.commands[name]
    options, _, _ = command.make_parser(click.Context(command)).parse_args(rest)
    named = options.get("on")
    for spec in [named] if isinstance(named, str) else named if isinstance(named, list) else ():
        parse(spec)


def _python(arguments):
    if arguments[:1] == ["-m"]:
        module, *rest = arguments[1:]
        if module == "pip":
            return _pip(rest)
        assert find_spec(module), module
        script = Path(find_spec(module).origin)
        if script.name == "__init__.py":
            script = script.with_name("__main__.py")
    else:
        script, rest = ROOT / arguments[0], arguments[1:]
    source = script.read_text(encoding="utf-8")
    if script.is_relative_to(ROOT / "benchmarks") or script.is_relative_to(ROOT / "examples"):
        for option in re.findall(r"(?<![\w-])--[\w-]+", " ".join(rest)):
            assert f'"{option}"' in source, option


def _pip(arguments):
    for word in arguments:
        assert not word.startswith("ulpine") or " @ " in word, "Ulpine is not on PyPI: that name may be a stranger's"
        if word.startswith("."):
            folder, _, extras = word.rstrip("]").partition("[")
            assert (ROOT / folder / "pyproject.toml").is_file()
            assert set(filter(None, extras.split(","))) <= PROJECT["optional-dependencies"].keys()


def _pytest(arguments):
    for word in arguments:
        if word.startswith("tests/"):
            assert list(ROOT.glob(word.partition("::")[0])), word


def _make(targets):
    rules = (ROOT / "Makefile").read_text(encoding="utf-8")
    for target in targets:
        assert f"\n{target}:" in rules, target


_CHECKS = {"ulpine": _ulpine, "python": _python, "pip": _pip, "pytest": _pytest, "make": _make}
