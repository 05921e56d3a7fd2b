"""The arguments of `generate`, with the meanings and defaults that they have in `transformers`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch

from tritonexec.errors import BindingError, UnsupportedError

_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "pad_token_id": None,
}
_NEW_TOKENS = 20  # If nothing sets a limit.
# The settings of a `generation_config` that would change the tokens, with the values at which they do not.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "dola_layers", "max_time")),
}


def defaults_of(config: Any) -> dict[str, Any]:
    """What a model's `generation_config` sets."""
    for name, neutral in _UNSUPPORTED.items():
        if (value := getattr(config, name, None)) not in (None, neutral, []):
            raise UnsupportedError(
                f"the model's generation_config has {name}={value!r}, which is not supported: set it to None"
            )
    values = {name: getattr(config, name, None) for name in (*_DEFAULTS, "max_length")}
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Request:
    """Its tensors are on the host."""

    given: torch.Tensor  # The prompts as they were passed.
    mask: torch.Tensor  # Which of those are text.
    new_tokens: int
    settings: dict[str, float]  # As `sampling` names them.
    end_tokens: torch.Tensor
    pad_token: int

    def aligned(self, keeps_padding: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompts with all padding on the left, and where each starts.

        Padding that all rows have is dropped, but for that on the left if `keeps_padding`.
        """
        lengths = self.mask.sum(1)
        width = int(lengths.max()) + (int(self.mask.int().argmax(1).min()) if keeps_padding else 0)
        ids = self.given.clamp(min=0) if keeps_padding else self.given * self.mask
        prompts = ids.gather(1, self.mask.argsort(dim=1, stable=True))
        return prompts[:, -width:], width - lengths

    @property
    def span(self) -> torch.Tensor:
        """True from each row's first token of text to its last."""
        return (self.mask.cumsum(1) > 0) & (self.mask.flip(1).cumsum(1).flip(1) > 0)

    def seen(self, vocabulary: int) -> torch.Tensor:
        """For each row, the tokens that the repetition penalty applies to."""
        counts = self.span & (self.given >= 0) & (self.given < vocabulary)
        seen = torch.zeros(len(self.given), vocabulary + 1, dtype=torch.bool, device="cpu")
        return seen.scatter_(1, self.given.where(counts, vocabulary), True)[:, :-1].contiguous()

    def after(self, tokens: torch.Tensor) -> Request:
        """The request for the rest, once these tokens have been generated."""
        order = self.span.argsort(dim=1, stable=True)  # Padding on the right goes to the left.
        return replace(
            self,
            given=torch.cat([self.given.gather(1, order), tokens], 1),
            mask=torch.cat([self.mask.gather(1, order), torch.ones_like(tokens, dtype=torch.bool)], 1),
            new_tokens=self.new_tokens - tokens.shape[1],
        )


def read_request(ids: Any, mask: Any, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    if unknown := sorted(arguments.keys() - _DEFAULTS):
        known = ", ".join(["attention_mask", "streamer", *_DEFAULTS])
        raise UnsupportedError(f"generate does not take {', '.join(unknown)}; it takes {known}")
    values = {**_DEFAULTS, **defaults, **arguments}
    ids = _integers("input_ids", ids)
    if ids.ndim != 2 or not ids.numel():
        raise BindingError(
            f"input_ids must have the shape [batch, length], and a token; got {list(ids.shape)}"
        )
    ends = _integers(
        "eos_token_id", [] if values["eos_token_id"] is None else values["eos_token_id"]
    ).flatten()
    pad = None if values["pad_token_id"] is None else _integers("pad_token_id", values["pad_token_id"])
    if pad is not None and pad.numel() != 1:
        raise BindingError(f"pad_token_id must be one integer, got {pad.tolist()}")
    if mask is None:
        mask = ids != pad if pad is not None and not torch.isin(pad, ends).any() else torch.ones_like(ids)
    mask = _integers("attention_mask", mask.bool() if torch.is_tensor(mask) else mask).bool()
    if mask.shape != ids.shape or not mask.any(1).all():
        raise BindingError(f"attention_mask must have the shape {list(ids.shape)}, and a token in each row")
    count = values["max_new_tokens"]
    if count is None:
        count = values["max_length"] - ids.shape[1] if "max_length" in values else _NEW_TOKENS
    if not isinstance(count, Integral) or int(count) < 1:
        raise BindingError(f"max_new_tokens must be a positive integer, got {count!r}")
    pad_token = int(pad if pad is not None else ends[0] if len(ends) else 0)
    return Request(ids, mask, int(count), _settings(values), ends, pad_token)


def _integers(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise BindingError(f"{name} must be integers, got a {type(value).__name__}: {error}") from None
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
        raise BindingError(f"{name} must be integers, got {tensor.dtype}")
    return tensor.long()


def _settings(values: Mapping[str, Any]) -> dict[str, float]:
    def number(name: str, off: float, least: float, most: float, kind: type = Real) -> float:
        value = off if values[name] is None else values[name]
        if not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
            what = "an integer" if kind is Integral else "a number"
            raise BindingError(f"{name} must be {what} from {least:g} to {most:g}, got {value!r}")
        return float(value)  # type: ignore[arg-type]

    penalty = {"repetition_penalty": number("repetition_penalty", 1, 1e-6, 1e6)}
    if not values["do_sample"]:
        return penalty | {"temperature": 1, "top_k": 1, "top_p": 1, "log_min_p": -math.inf, "noise": 0}
    min_p = number("min_p", 0, 0, 1)
    return penalty | {
        "temperature": number("temperature", 1, 1e-20, 1e20),
        "top_k": min(number("top_k", 0, 0, math.inf, Integral), 1 << 24),
        "top_p": number("top_p", 1, 0, 1),
        "log_min_p": math.log(min_p) if min_p else -math.inf,
        "noise": 1,
    }
