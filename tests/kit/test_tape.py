"""The gate computes what Python would: any arithmetic, on sizes that it has not seen."""

import math
import operator
import random
import sys
from functools import lru_cache
from types import SimpleNamespace

import pytest
import torch

from native_core.kit import integers
from native_core.kit.plan import Allocate, Decline, Launch, Plan
from native_core.kit.replaying import replays
from native_core.kit.table import Op

EXPRESSION = []


def plan(at, x, shifts, dims):
    value = EXPRESSION[0](*shifts)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return Decline("too wide")
    return Plan("sum", [Allocate(x.shape, x.dtype)], [Launch((), [value])])


@pytest.fixture
def evaluate(simulate, monkeypatch):
    """`evaluate(f)(a, b)` passes two SymInts, and returns what the kernel was launched with."""
    monkeypatch.setitem(sys.modules, "tape_plan", SimpleNamespace(plan=plan))
    launched = []
    simulate([Op("roll", {"toy": "tape_plan:plan"})], lambda spec, values: launched.extend(values))

    def of(function):
        EXPRESSION[:] = [function]

        def call(a, b):
            launched.clear()
            torch.ones(1, 1).roll((a, b), (0, 1))
            return launched[0] if launched else None

        return call

    return of


def in_python(function, a, b):
    try:
        value = function(a, b)
    except (ZeroDivisionError, ValueError, OverflowError):
        return None
    return None if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


NAMES = "add sub mul floordiv mod rshift and_ or_ xor truediv lt le eq ne gt ge".split()
RECORDED = {name: getattr(operator, name) for name in NAMES} | {
    "lshift": lambda a, b: (a >> 20) << (b % 30 if b != 7 else 70),
    "reflected": lambda a, b: (7 - a) + 1000 // (b | 1) + (1 << (a & 15)) + 99 % (b | 1),
    "unary": lambda a, b: abs(a) - ~b + -(+a) + bool(b),
    "divmod": lambda a, b: sum(divmod(a, b)),
    "bit_length": lambda a, b: a.bit_length(),
    "least": lambda a, b: integers.least(a, b, 1000) - integers.greatest(a, b),
    "gcd": integers.gcd,
    "isqrt": lambda a, b: integers.isqrt(a),
    "powers": lambda a, b: integers.power_above(a >> 2) + integers.power_below(b),
    "round_up": lambda a, b: integers.round_up(a, (b & 255) + 1),
    "reals": lambda a, b: (a * 0.1 - b) / 3 + 2.5 / (b + 0.5),
    "real guards": lambda a, b: (a * 0.5 <= b) + 2 * (a / 4 == b) + 4 * (a < math.inf),
    "builtins": lambda a, b: max(a, b) + math.prod([a & 7, b & 7]) + isinstance(a, int),
}
cached = lru_cache(lambda n: 3 * n)
PINNED = {
    "index": lambda a, b: range(5)[a % 5] + math.gcd(a, b),
    "float": lambda a, b: math.sqrt(abs(a)) + round(b / 7) + int(a / 3),
    "power": lambda a, b: (a % 9) ** 2 + a.bit_count(),
    "text": lambda a, b: len(f"{a:x}{b}"),
    "cache": lambda a, b: cached(a) + b,
}


def numbers(rng):
    edges = [0, 1, -1, 2, 2**31, 2**53 + 1, 2**62, 2**63 - 1, 3037000499**2 - 1, -(2**62)]
    while True:
        small, any_size = rng.randint(-9, 9), rng.getrandbits(rng.randint(1, 61))
        yield rng.choice([small, small, any_size, any_size, -any_size, rng.choice(edges)])


@pytest.mark.filterwarnings("ignore:.*stays on PyTorch")
@pytest.mark.parametrize("name", RECORDED | PINNED)
def test_the_gate_agrees_with_python(evaluate, name):
    function, draw = (RECORDED | PINNED)[name], numbers(random.Random(name))
    call = evaluate(function)
    for _ in range(400):
        a, b = next(draw), next(draw)
        assert call(a, b) == in_python(function, a, b), (a, b)
    assert replays() > (150 if name in RECORDED else 0)


@pytest.mark.parametrize("name", RECORDED)
def test_ordinary_sizes_need_few_recordings(evaluate, name):
    call = evaluate(RECORDED[name])
    for n in range(1, 101):
        call(1000 + 7 * n, n % 40 + 1)
    assert replays() >= 95
