"""From text to tokens and back, as the model's publisher does it."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from ulpine.errors import UsageError
from ulpine.graph import hub
from ulpine.graph.data.companions import Companions, read_settings, read_text
from ulpine.graph.files import first_line
from ulpine.paths import user_path


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    story: tuple[str, ...]


class Tokenizer:
    """Raises `UsageError` if there is none, or its files are damaged."""

    def __init__(self, companions: Companions, option: str | None = None) -> None:
        path, self._companions = _located(companions, option)
        self._name, self._spec = path.name, read_settings(path)
        self._config = self._companions.settings("tokenizer_config.json")
        self._path, self._plain = path, self._built(path, None)
        self._truncating: dict[int, Any] = {}

    def encode(self, text: str, longest: int | None = None) -> Tokens:
        """Plain text is cut to `longest` tokens, or to the most that the model takes."""
        story = [f"tokenized by {self._name}"]
        try:
            text.encode()
        except UnicodeError as error:
            raise UsageError("The prompt holds bytes that are not text; give it in UTF-8.") from error
        if self._template is not None:
            ids = self._plain.encode(self._as_chat(text), add_special_tokens=False).ids
            return Tokens(ids, ("in the chat template", *story))
        ids = self._plain.encode(text).ids
        limit = self._config.get("model_max_length")
        if (longest := longest or (limit if isinstance(limit, int) else None)) and len(ids) > longest:
            if longest not in self._truncating:
                self._truncating[longest] = self._built(self._path, longest)
            story.append(f"cut from {len(ids):,} tokens")
            ids = self._truncating[longest].encode(text).ids
        if not ids:
            raise UsageError(f"The prompt {text!r:.40} has no tokens; give some text.")
        return Tokens(ids, tuple(story))

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """A model may have more logits than its tokenizer has tokens."""
        known = [token for token in ids if self._plain.id_to_token(token) is not None]
        return str(self._plain.decode(known, skip_special_tokens=not special))

    def continuation(self, prompt: Sequence[int], ids: Sequence[int], *, special: bool = False) -> str:
        """The text that these tokens add. Alone, the first might lose its leading space."""
        whole, start = (self.decode(tokens, special=special) for tokens in ([*prompt, *ids], prompt))
        return whole[len(start) :] if whole.startswith(start) else self.decode(ids, special=special)

    @cached_property
    def padding(self) -> int:
        return self._id_of("pad_token") or 0

    @cached_property
    def stops(self) -> frozenset[int]:
        """The tokens that end a text."""
        stated = self._companions.settings("generation_config.json").get("eos_token_id")
        ids = [*(stated if isinstance(stated, list) else [stated]), self._id_of("eos_token")]
        return frozenset(token for token in ids if isinstance(token, int))

    def _id_of(self, key: str) -> int | None:
        return self._plain.token_to_id(self._special[key]) if key in self._special else None

    @cached_property
    def _special(self) -> dict[str, str]:
        entries = {key: x.get("content") if isinstance(x, dict) else x for key, x in self._config.items()}
        return {key: value for key, value in entries.items() if key.endswith("_token") and isinstance(value, str)}

    def _built(self, path: Path, longest: int | None) -> Any:
        """Without the padding and truncation that the file may have kept from training."""
        import tokenizers

        cut = longest and {"direction": "Right", "max_length": longest, "strategy": "LongestFirst", "stride": 0}
        try:
            built: Any = tokenizers.Tokenizer.from_str(json.dumps(self._spec | {"padding": None, "truncation": cut}))
            return built if tokenizers.__version__.startswith("0.") else built.compile()
        except Exception as error:  # the library raises plain ones
            raise UsageError(f"{path} is not a tokenizer ({first_line(error)}); name a tokenizer.json.") from error

    @cached_property
    def _template(self) -> Callable[..., str] | None:
        source = self._config.get("chat_template")
        if isinstance(source, list):
            source = next((x.get("template") for x in source if isinstance(x, dict) and x.get("name") == "default"), "")
        if path := self._companions.find("chat_template.jinja"):
            source = read_text(path)
        return _renderer(source, self._special) if source and isinstance(source, str) else None

    def _as_chat(self, text: str) -> str:
        assert self._template is not None
        return self._template(messages=[{"role": "user", "content": text}], add_generation_prompt=True)


def tokenizer_files(companions: Companions, option: str | None) -> dict[str, Path]:
    """All that text may need, by the names under which they would lie beside a model."""
    path, beside = _located(companions, option)
    found = {
        name: beside.find(name) for name in ("tokenizer_config.json", "chat_template.jinja", "generation_config.json")
    }
    found |= {name: companions.find(name) for name in ("genai_config.json", "config.json")}
    return {"tokenizer.json": path} | {name: file for name, file in found.items() if file}


def _located(companions: Companions, option: str | None) -> tuple[Path, Companions]:
    if option is not None and option.endswith(".json"):
        if option.startswith(hub.SCHEME):
            return hub.download(option), Companions.at(posixpath.dirname(option))
        return user_path(option), Companions.at(str(user_path(option).parent))
    companions = companions if option is None else Companions.at(option)
    if (path := companions.find("tokenizer.json")) is None:
        raise UsageError(
            f"No tokenizer.json was found {f'in {option}' if option else 'with the model'}; "
            "name the file, its folder or hf://OWNER/REPOSITORY with --tokenizer."
        )
    return path, companions


def _renderer(source: str, special: Mapping[str, str]) -> Callable[..., str]:
    """A template is a stranger's program, so it runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(special, raise_exception=refuse, strftime_now=datetime.now().strftime)
    # A tag that marks the assistant's words for training, and prints its content.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source)

    def render(**values: Any) -> str:
        try:
            return environment.from_string(source).render(**values)
        except Exception as error:
            raise UsageError(
                f"The model's chat template fails ({first_line(error)}); give --tokenizer a folder without it."
            ) from error

    return render
