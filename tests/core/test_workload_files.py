"""Workloads as people type them."""

import pytest
import torch

from native_core.plugin import Workload, load_workloads

CLEAN = {
    "name": '"a"',
    "shape": "[2, 3, 4, 1000]",
    "dtype": '"bfloat16"',
    "call": '"x * w + b"',
    "setup": r'"w = like(1000)\nb = w + 1"',
    "channels_last": "false",
    "high": "1000",
}


def text(**changes):
    lines = (f"{key} = {value}\n" for key, value in (CLEAN | changes).items() if value)
    return "[[mine]]\n" + "".join(lines)


@pytest.mark.parametrize(
    "key, value",
    [
        ("channels_last", '"false"'),
        ("channels_last", '"No"'),
        ("dtype", '"torch.bfloat16"'),
        ("dtype", '"BF16"'),
        ("setup", '"""\n    w = like(1000)\n    b = w + 1\n    """'),
        ("call", '"""\n    x * w + b\n"""'),
        ("shape", '"2x3x4x1000"'),
        ("shape", '"(2, 3, 4, 1000)"'),
        ("shape", '["2", 3, 4, 1e3]'),
        ("high", '"1000"'),
        ("high", "1e3"),
    ],
)
def test_another_spelling_gives_the_same_workload(key, value):
    assert load_workloads(text(**{key: value}), "mine") == load_workloads(text(), "mine")


def test_a_file_from_windows():
    saved = "\N{BYTE ORDER MARK}" + text().replace("\n", "\r\n")
    assert load_workloads(saved, "mine") == load_workloads(text(), "mine")


def test_a_call_may_be_a_tuple_and_end_in_a_comment():
    call, x = Workload("a", (3,), "torch.half", "x.min(), x.max()  # both").prepare("cpu")
    assert x.dtype == torch.float16 and call(x) == (x.min(), x.max())


@pytest.mark.parametrize(
    "document, cause",
    [
        ("", "named 'mine', but the file is empty"),
        ("Mine = []", "named 'mine', but the file has only Mine"),
        (text().replace("[[mine]]", "[mine]"), "start each one with [[mine]]"),
        (
            text(dtype='"flaot32"'),
            "'a': dtype: torch has no dtype 'flaot32' (did you mean 'float32",
        ),
        (
            text(channel_last="true"),
            "'a': there is no key 'channel_last' (did you mean 'channels_l",
        ),
        (text(name=None, call=None), "workload 1: it has no name and no call"),
        (text(channels_last='"perhaps"'), "channels_last: expected true or false, not 'perhaps'"),
        (text(channels_last="true", shape="[8]"), "channels_last needs a shape of 4 dims"),
        (text(shape="[2, -3]"), "shape: [2, -3] is not a shape"),
        (text(shape="[2.5]"), "shape: [2.5] is not a shape"),
        (text(shape='["1,024"]'), "shape: ['1,024'] is not a shape"),
        (text(high="0"), "high: expected a whole number above 0"),
        (text(call='"y = x.sum()"'), "call: 'y = x.sum()' is not a Python expression"),
        (text(setup='["w = 1"]'), "setup: expected Python code in a string"),
        (text(setup=r'"w = 1\n  b = 2"'), "is not Python: unexpected indent"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_a_mistake_is_named(document, cause):
    with pytest.raises(ValueError) as raised:
        load_workloads(document, "mine")
    assert cause in str(raised.value)
