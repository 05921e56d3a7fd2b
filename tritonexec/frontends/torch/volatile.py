"""Clocks and sources of entropy. They give another answer at each call, and change nothing that shows."""

from __future__ import annotations

import datetime
import os
import random
import secrets
import time
import uuid
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

# The hidden generators behind `random.random`, `np.random.rand` and their like.
GLOBAL_GENERATORS = {"random": random.random.__self__, "numpy.random": np.random.rand.__self__}  # type: ignore[attr-defined]

_TIMERS = "time monotonic perf_counter process_time thread_time"
_ALWAYS = (
    *(getattr(time, name + unit) for name in _TIMERS.split() for unit in ("", "_ns")),
    *(time.localtime, time.gmtime, time.ctime, time.strftime),
    *(datetime.datetime.now, datetime.datetime.today, datetime.datetime.utcnow, datetime.date.today),
    *(secrets.choice, secrets.randbelow, secrets.randbits, secrets.token_bytes, secrets.token_hex),
    *(os.urandom, random.SystemRandom, uuid.uuid1, uuid.uuid4),
)
_UNLESS_SEEDED = (random.Random, np.random.RandomState, np.random.default_rng, np.random.PCG64)
_CALENDARS = (datetime.datetime, datetime.date)
_MODULES = (datetime, os, random, secrets, time, uuid, np, np.random)
_METHODS = (MethodType, BuiltinMethodType)
_IDS = frozenset(map(id, (*_ALWAYS, *_UNLESS_SEEDED, *_CALENDARS)))


def is_volatile(value: Any) -> bool:
    return id(value) in _IDS or isinstance(value, random.SystemRandom)


def leads_to_volatile(value: Any) -> bool:
    """Whether `value` is volatile, or a module that has such a member or a hidden generator."""
    return is_volatile(value) or any(value is each for each in _MODULES) or _always_varies(value)


def varies(function: Any, arguments: Any) -> bool:
    """Whether this call gives another result each time."""
    if any(function is each for each in _UNLESS_SEEDED):
        return all(each is None for each in arguments)
    return _always_varies(function)


def _always_varies(function: Any) -> bool:
    owner = getattr(function, "__self__", None) if isinstance(function, _METHODS) else None
    if isinstance(owner, random.SystemRandom):
        return True
    return function in _ALWAYS if owner is not None else any(function is each for each in _ALWAYS)
