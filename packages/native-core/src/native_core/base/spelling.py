"""Text as people type it: yes and no, lists of names, shapes, and what a misspelling meant."""

from collections.abc import Iterable

_YES = "1", "true", "yes", "y", "on", "enable", "enabled"
_NO = "0", "false", "no", "n", "off", "disable", "disabled", "none"
_ANSWERS = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)
_SEPARATORS = str.maketrans(dict.fromkeys(",;'\"[]()", " "))


def unquoted(text: str) -> str:
    """Docker's env files pass on the quotes around a value, which a shell would remove."""
    text = text.strip()
    return text[1:-1] if text[:1] in ("'", '"') and text.endswith(text[0]) else text


def yes_or_no(text: str) -> bool | None:
    """None if it is neither."""
    return _ANSWERS.get(unquoted(text).lower())


def flag(value: object) -> bool:
    """As `bool`, except that a string is read: "false" and "0" are false."""
    answer = yes_or_no(value) if isinstance(value, str) and value else bool(value)
    if answer is None:
        raise ValueError(f"expected true or false, not {value!r}")
    return answer


def words(text: str) -> list[str]:
    """The names in "a,b", "a b", "a; b" or "['a', 'b']"."""
    return text.translate(_SEPARATORS).split()


def whole_number(value: object) -> int | None:
    """Of 1000, 1e3 or "1000". None for anything else, a negative number included."""
    digits = str(value).strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() else None


def shape(value: object) -> tuple[int, ...]:
    """The sizes in a list of whole numbers, or in text such as "32,128" or "32x128"."""
    if isinstance(value, list | tuple):
        typed = list(value)
    else:
        typed = words(str(value).lower().replace("x", ",").replace("×", ","))
    sizes = tuple(size for size in map(whole_number, typed) if size is not None)
    if len(sizes) < len(typed) or value == "":
        raise ValueError(f"{value!r} is not a shape such as [32, 128256]")
    return sizes


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that is most like `word`, if any has a likeness of `cutoff`, from 0 to 1."""
    from difflib import get_close_matches  # which `import torch` should not wait for

    return next(iter(get_close_matches(word, list(choices), 1, cutoff)), None)


def did_you_mean(name: str | None) -> str:
    """A remark for the end of a message, or nothing if there is no name to suggest."""
    return f" (did you mean {name!r}?)" if name else ""
