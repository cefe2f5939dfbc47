"""From a sample of any kind to the tensors that it gives a model."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ulpine.errors import UsageError
from ulpine.graph.data.companions import Companions, read_text
from ulpine.graph.data.decoder import TextModel
from ulpine.graph.data.preprocessing import Preprocessing, preprocessing_for
from ulpine.graph.data.text import Tokenizer
from ulpine.graph.given import Fitted, Given
from ulpine.graph.model import Graph
from ulpine.graph.samples import Sample
from ulpine.graph.sizes import is_past

if TYPE_CHECKING:
    from ulpine.graph.data.pictures import PictureInput


class Reader:
    """Looks for the model's tokenizer or preprocessing only once a sample needs it. Raises `UsageError`."""

    def __init__(
        self,
        graph: Graph,
        model: object = None,
        preprocess: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        """`model` is as the user named it."""
        self._graph, self._companions = graph, Companions.of_model(model)
        self._preprocess, self._tokenizer = (None if x is None else os.fspath(x) for x in (preprocess, tokenizer))
        self.text_model = TextModel(graph, self._companions)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._companions, self._tokenizer)

    def prompt_of(self, sample: Sample) -> str | None:
        """The sample's text, if it is a prompt or a text file."""
        if isinstance(sample.inputs, Path) and sample.is_text:
            if not (text := read_text(sample.inputs).rstrip("\n")):
                raise UsageError(f"{sample.inputs} holds no text; fill or remove it.")
            return text
        return sample.prompt

    def given(self, sample: Sample) -> Given | None:
        """What `make` takes. Tensor files are left for it to read."""
        if (prompt := self.prompt_of(sample)) is not None:
            model = self.text_model
            name, tokens = model.ids.name, self.tokenizer.encode(prompt, model.length)
            story = (*tokens.story, *[f"padded from {len(tokens.ids)}"] * (len(tokens.ids) < (model.length or 0)))
            feed = model.feed(tokens.ids, padding=self.tokenizer.padding)
            return {
                key: Fitted(
                    value, story if key == name else ("an empty cache" if is_past(key) else "to suit the text",)
                )
                for key, value in feed.items()
            }
        if isinstance(sample.inputs, Path) and sample.is_picture:
            from ulpine.graph.data.pictures import picture_inputs

            return picture_inputs(sample.inputs, *self._for_pictures)
        return sample.inputs

    @cached_property
    def _for_pictures(self) -> tuple[PictureInput, Preprocessing]:
        from ulpine.graph.data.pictures import PictureInput

        target = PictureInput.of(self._graph)
        return target, preprocessing_for(self._companions, self._preprocess, target.side)
