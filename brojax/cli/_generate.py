"""`brojax generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import brojax
from brojax._terminal import printable
from brojax.cli._loading import (
    Adapter,
    Int8,
    Loader,
    MaxPixels,
    Revision,
    TemplateVariables,
    parse_variables,
)
from brojax.cli._runtime import Model, runtime

_SHORT_PROMPT = 256  # Tokens: as many as the reply has by default.


def generate(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="A question, or a text to continue.")],
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image to ask about. Repeat for more.")
    ] = None,
    min_pixels: Annotated[int | None, Option(min=1, help="Enlarge images below this area.")] = None,
    max_pixels: MaxPixels = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    chat: Annotated[bool, Option(help="Use the chat template, if the model has one.")] = True,
    chat_template_kwargs: TemplateVariables = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="By default 256, or what the context has room for.")
    ] = None,
    temperature: Annotated[
        float, Option(min=0, help="0 takes the likeliest token, whatever --top-k and --top-p are.")
    ] = 0.0,
    top_k: Annotated[int | None, Option(min=1, help="Draw from this many tokens.")] = None,
    top_p: Annotated[float, Option(min=0, max=1, help="Draw from this much probability.")] = 1.0,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the draws.")] = 0,
    int8: Int8 = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Answer a prompt, and print the text as it comes."""
    import jax

    from brojax.data._stops import stop_ids

    if (variables := parse_variables(chat_template_kwargs)) and not chat:
        raise ValueError("--chat-template-kwargs needs a chat template, and none is in use")
    options = {
        "min_pixels": min_pixels,
        "max_pixels": max_pixels,
        "chat_template_kwargs": variables,
    }
    loader = Loader("generate", model, revision=revision, adapter=adapter, **options)
    processor = loader.processor
    arrays = _encode(processor, prompt, image or [], system, chat, variables)
    with runtime() as dtype:
        # A CPU decodes faster from 16-bit weights, but widens them for each piece of a prompt.
        as_stored = dtype == "float32" and arrays["input_ids"].shape[1] <= _SHORT_PROMPT
        loaded = loader.model(None if as_stored else dtype, int8=int8)
        room = loaded.config.context_length - arrays["input_ids"].shape[1]
        stops = stop_ids(dict(loaded._origin.files), loaded.config, processor._stop_ids())
        printer = _Printer(processor, stops)
        brojax.generate(
            loaded,
            loaded.prepare(**arrays),
            max_new_tokens=max_new_tokens or max(min(256, room), 1),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            key=jax.random.key(seed),
            stop_ids=stops,
            callback=lambda ids: printer.add(int(ids[0])),
        )
        printer.finish()


def _encode(
    processor: Any,
    prompt: str,
    images: list[Path],
    system: str | None,
    chat: bool,
    variables: dict[str, Any],
) -> Any:
    """The images come before the prompt, unless it has a marker where each one goes."""
    from brojax.data._template import Template

    if images and not processor._image_marker:
        raise ValueError("--image needs a Qwen-VL, and this model reads only text")
    options: dict[str, Any] = {"images": images} if images else {}
    template = Template(processor.tokenizer)
    is_templated = chat and template.source and not template.has_written(prompt)
    if processor._image_marker not in prompt:
        prompt = processor._image_marker * len(images) + prompt
    if is_templated:
        turns = [("system", system), ("user", prompt)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        return processor(messages=messages, chat_template_kwargs=variables, **options)
    if system is not None:
        raise ValueError("--system needs a chat template, and none is in use")
    return processor(prompt, **options)


class _Printer:
    """Prints tokens, holding back those that end in the middle of a character."""

    def __init__(self, processor: Any, stop_ids: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self.processor, self.stream = processor, DecodeStream(skip_special_tokens=True)
        self.stop_ids = stop_ids
        self.held_back: list[int] = []

    def add(self, token: int) -> None:
        if token not in self.stop_ids:
            text = self.stream.step(self.processor.tokenizer.backend_tokenizer, token)
            self.held_back = [] if text else [*self.held_back, token]
            self._print(text or "")

    def finish(self) -> None:
        self._print(self.processor.decode(self.held_back) + "\n")

    def _print(self, text: str) -> None:
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
