"""The generator that users get."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from tritonexec import api
from tritonexec.backends.cuda import cuda_torch
from tritonexec.errors import BindingError, Error, GraphError
from tritonexec.executor import Executor, Params
from tritonexec.generation import sampling
from tritonexec.generation.request import Request, defaults_of, read_request
from tritonexec.ir.graph import Graph
from tritonexec.program.buckets import bucket_of
from tritonexec.program.saved.contents import read_saved, save_program
from tritonexec.runtime.tensors import duplicate
from tritonexec.utils.host import is_host
from tritonexec.utils.reporting import only_our_errors

CHUNK = 128  # The most tokens of each row that one run takes.
MAX_BATCH = 256
VERSION = 1  # Of the attachment that a saved generator has beside its program.

_OPTIONS = ("precision", "weights", "tune", "dump", "devices")
_ATTACHMENT = "generator.json"
_RUNS_AHEAD = 2  # Queued beyond the token that the host waits for.


class TextGenerator:
    """Generates text with a causal language model from `transformers`, for one caller at a time.

    Args:
        max_length: The most tokens of a row, prompt included.
        max_batch: The most rows of a request.
        options: `precision`, `weights`, `tune`, `dump` and `devices`, as for `tx.compile`.
    """

    @only_our_errors("compiling")
    def __init__(
        self, model: Any, max_length: int = 2048, max_batch: int = 1, device: Any = None, **options: Any
    ) -> None:
        if unknown := sorted(options.keys() - _OPTIONS):
            raise Error(f"TextGenerator has no options {unknown}; it has {list(_OPTIONS)}")
        defaults = defaults_of(getattr(model, "generation_config", None))
        source = trace_step(model, max_length, max_batch)
        # A model with a table of positions cannot go past its end.
        limit = getattr(model.config.get_text_config(), "n_positions", max_length)
        self._start(
            api.compile(source, device=device, **options), min(max_length, limit), max_batch, defaults
        )

    def _start(self, executor: Executor, max_length: int, max_batch: int, defaults: dict[str, Any]) -> None:
        self.executor, self.max_length, self.max_batch = executor, max_length, max_batch
        self._defaults, self._lock = defaults, threading.Lock()
        self._may_hold_nan = False
        self._device = cuda_torch.torch_name(executor.program.options.device)
        self._vocabulary = int(executor.get_input_info()[0]["seen"][1])
        self._chunk = min(CHUNK, max(max_length, 2))
        # Short chunks are padded to the bucket of the longest, so that two plans serve each size of batch.
        for rows in {min(bucket_of(each)[1], max_batch) for each in range(1, max_batch + 1)}:
            for length in (self._chunk, 1):
                executor.prepare(
                    (rows, length), (rows,), (), (rows, self._vocabulary), (len(sampling.SETTINGS),)
                )

    def generate(
        self, input_ids: Any, attention_mask: Any = None, *, streamer: Any = None, **arguments: Any
    ) -> torch.Tensor:
        """The prompts and then the new tokens, as `transformers`' `generate` returns them.

        Takes its `max_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`,
        `repetition_penalty`, `eos_token_id` and `pad_token_id`. Defaults come from `generation_config`.
        """
        request = read_request(input_ids, attention_mask, arguments, self._defaults)
        self._check(request)
        columns, has_ended = [request.given], torch.zeros(len(request.given), dtype=torch.bool, device="cpu")
        with self._lock:
            if streamer is not None:
                streamer.put(request.given)
            try:
                for tokens in self._tokens(request):
                    tokens = tokens.masked_fill(has_ended, request.pad_token)
                    if ((tokens == sampling.NO_TOKEN) & ~has_ended).any():
                        raise Error(
                            "the model's logits are NaN or infinite: try a wider dtype or `precision`"
                        )
                    columns.append(tokens[:, None])
                    if streamer is not None:
                        streamer.put(tokens)
                    if (has_ended := has_ended | torch.isin(tokens, request.end_tokens)).all():
                        break
                self.executor.synchronize()
                self._may_hold_nan = [sampling.NO_TOKEN] in self.executor.get_output(0).tolist()
            finally:
                if streamer is not None:
                    streamer.end()
        return torch.cat(columns, 1).to(input_ids.device if torch.is_tensor(input_ids) else "cpu")

    def load_params(self, params: Params) -> None:
        """Replaces weights between requests, by their names in the model's state dict."""
        with self._lock:
            self.executor.load_params(params)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which `TextGenerator.load` opens without the model or `transformers`."""
        fields = {"max_length": self.max_length, "max_batch": self.max_batch, "defaults": self._defaults}
        save_program(self.executor.program, path, {_ATTACHMENT: {"version": VERSION, **fields}})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = None) -> TextGenerator:
        saved = read_saved(path, sampling.OPS)
        fields = saved.attachment(_ATTACHMENT)
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise GraphError(
                f"{saved.name} is not a generator of version {VERSION}, as `TextGenerator.save` writes"
            )
        generator = object.__new__(cls)
        generator._start(
            Executor(saved.on(device)), fields["max_length"], fields["max_batch"], fields["defaults"]
        )
        return generator

    def _check(self, request: Request) -> None:
        rows, length = request.prompts.shape
        if rows > self.max_batch:
            raise BindingError(f"a batch of {rows} is above this generator's max_batch of {self.max_batch}")
        if length + request.new_tokens > self.max_length:
            raise BindingError(
                f"a prompt of {length} tokens and max_new_tokens={request.new_tokens} are above "
                f"this generator's max_length of {self.max_length}"
            )
        if not 0 <= int(request.prompts.min()) <= int(request.prompts.max()) < self._vocabulary:
            raise BindingError(f"input_ids must be from 0 to {self._vocabulary - 1}")

    def _tokens(self, request: Request) -> Iterator[torch.Tensor]:
        """Each step's tokens, on the host. The device runs ahead, and never waits for the host."""
        token, ex = self._prefill(request), self.executor
        waiting = deque([cuda_torch.download_later(token)])
        ahead = 0 if is_host(self._device) else _RUNS_AHEAD
        for _ in range(request.new_tokens - 1):
            if len(waiting) > ahead:
                yield waiting.popleft()().flatten()
            ex.run()
            waiting.append(cuda_torch.download_later(token))
        yield from (each().flatten() for each in waiting)

    def _prefill(self, request: Request) -> torch.Tensor:
        """Runs the prompts, and binds the executor for decoding. Each run replaces the tokens returned."""
        ex, (rows, length) = self.executor, request.prompts.shape
        first = (length - 1) % self._chunk + 1
        padding = 0 if first == 1 else max(bucket_of(self._chunk)[0] - first, 0)
        seen = torch.zeros(rows, self._vocabulary, dtype=torch.bool, device="cpu")
        seen.scatter_(1, request.given.clamp(0, self._vocabulary - 1), True)
        settings = torch.tensor([request.settings[name] for name in sampling.SETTINGS], device="cpu").float()
        held = request.starts, torch.tensor(-padding, device="cpu"), seen, settings
        inputs = dict(
            zip(("starts", "filled", "seen", "settings"), (duplicate(x, self._device) for x in held))
        )
        token = cuda_torch.empty((rows, 1), torch.int64, self._device)
        if self._may_hold_nan:  # A hidden NaN can still spread, as 0 times NaN.
            ex.reset_state()
        self._may_hold_nan = True
        if request.settings["noise"]:
            ex.seed(int(torch.randint(1 << 62, (), device="cpu")))
        padded = torch.nn.functional.pad(request.prompts, (padding, 0))
        for chunk in padded.split([padding + first, *[self._chunk] * ((length - first) // self._chunk)], 1):
            ex(duplicate(chunk, self._device), **inputs, out=token)
        ex.set_input_zero_copy(tokens=token, **inputs)
        ex.set_output_zero_copy(0, token)
        return token


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise Error("generating text needs transformers: run `pip install '.[transformers]'` in the checkout")


def trace_step(model: Any, max_length: int, max_batch: int) -> Graph:
    """The graph of one step, for any batch and chunk."""
    for name, value, most in (("max_length", max_length, 1 << 24), ("max_batch", max_batch, MAX_BATCH)):
        if type(value) is not int or not 1 <= value <= most:
            raise Error(f"{name} must be an integer from 1 to {most}, got {value!r}")
    require_transformers()
    from tritonexec.frontends.torch import from_torch
    from tritonexec.generation.step import Step, for_tracing, with_model_names

    rows = min(max_batch, 2)
    batch = {0: torch.export.Dim("batch", min=1, max=max_batch)} if rows > 1 else {}
    chunk = torch.export.Dim("chunk", min=1, max=CHUNK)
    with for_tracing(model):
        # Spare slots keep the cache longer than any chunk, which torch would otherwise guard on.
        step = Step(model, -(-max(max_length, CHUNK + 1) // 16) * 16, max_batch)
        examples = (
            *(torch.zeros(shape, dtype=torch.int64) for shape in ((rows, 3), (rows,), ())),
            torch.zeros(rows, step.vocabulary, dtype=torch.bool),
            torch.zeros(len(sampling.SETTINGS)),
        )
        graph = from_torch(step, examples, (batch | {1: chunk}, batch, None, batch, None))
    return with_model_names(graph)
