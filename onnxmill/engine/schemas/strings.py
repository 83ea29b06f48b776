"""Patterns for the strings that llguidance has no rule for."""

import re
from collections.abc import Iterator

KNOWN_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)

_HEX = "[0-9a-f]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_IPV6 = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"
_DATE = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"  # noqa: E501
_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]Z"
_EMAIL = r"[a-z0-9]+([._-][a-z0-9]+)*@[a-z0-9]+(\.[a-z]{2,})+"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


# pydantic's own formats, and the standard ones again, for the keys of a dict.
FORMAT_PATTERNS = {
    name: f"^({pattern})$"
    for name, pattern in {
        **{f"uuid{version}": _uuid(version) for version in "1345678"},
        "uuid": _uuid("[1-8]"),
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "email": _EMAIL,
        "name-email": f"[A-Za-z]+( [A-Za-z]+)* <{_EMAIL}>",
        "base64": _base64("[A-Za-z0-9+/]"),
        "base64url": _base64("[A-Za-z0-9_-]"),
        "fraction": "-?(0|[1-9][0-9]*)(/[1-9][0-9]*)?",
        "color": f"#{_HEX}{{6}}",
        "ipv4": _IPV4,
        "ipv6": _IPV6,
        "ipvanyaddress": f"{_IPV4}|{_IPV6}",
        **dict.fromkeys(("ipv4interface", "ipvanyinterface"), f"{_IPV4}/(3[0-2]|[12]?[0-9])"),
        "ipv6interface": f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])",
        **dict.fromkeys(
            ("ipv4network", "ipvanynetwork"),
            rf"{_BYTE}\.(0\.0\.0/8|{_BYTE}\.(0\.0/16|{_BYTE}\.(0/24|{_BYTE}/32)))",
        ),
        "ipv6network": f"({_HEX}{{1,4}}:){{1,4}}:/64",
    }.items()
}

# How some releases of pydantic begin a Decimal's pattern, to say that it has a digit.
DECIMAL_LOOKAHEAD = "^(?!^[-+.]*$)"

_ESCAPE_CLASS_OR_REPEAT = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|[*+]")


def bounded_forms(pattern: str, shortest: int, longest: int | None) -> Iterator[str]:
    """Patterns that match only what this one does, and fewer and fewer lengths."""
    most = longest
    while True:
        for least in dict.fromkeys((0, min(shortest, most or shortest))):
            yield f"^({_with_repeats(pattern, least, most)})$"
        if most is None or most <= 1:
            return
        most = most * 3 // 4


def _with_repeats(pattern: str, least: int, most: int | None) -> str:
    def bounded(match: re.Match[str]) -> str:
        if match[0] not in "*+":
            return match[0]
        return f"{{{max(least, int(match[0] == '+'))},{most or ''}}}"

    if not pattern.endswith("$"):
        pattern = f"({pattern}).*"
    return _ESCAPE_CLASS_OR_REPEAT.sub(bounded, pattern)
