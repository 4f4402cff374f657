"""Recognises credentials by the names that they are assigned to, and by their formats."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpumon.redaction import entropy

MIN_SECRET_LENGTH = 8

_KEY = "(?:api|access|secret|private|license)[_-]?key"
_CREDENTIAL_WORD = f"(?:secret|passw(?:or)?d|passphrase|credentials?|{_KEY})"
# In training code, "token" often names a token of a vocabulary, such as `pad_token`.
_NOT_CREDENTIAL = "".join(f"(?<!{word}[_-])" for word in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "next"))
_TOKEN = f"{_NOT_CREDENTIAL}token"

_CERTAIN_NAME = re.compile(rf"{_CREDENTIAL_WORD}$", re.IGNORECASE)
_SETTING_NAME = re.compile(rf"(?:{_TOKEN}|[._-]pass|[._-]pwd)$", re.IGNORECASE)
_LIKELY_NAME = re.compile(
    rf"(?:{_TOKEN}|(?:^|[._-])(?:pass|pwd|auth|authorization|dsn|webhook|cookie|pat)|[_-]key)$"
    rf"|(?:^|[_-])(?:{_CREDENTIAL_WORD}|{_TOKEN}|webhook)[_-](?!.*(?:file|path|dir|name|type|dtype)$)",
    re.IGNORECASE,
)
# A bare "key" is more often the key of a dict or of a state dict.
_AMBIGUOUS_NAME = re.compile(r"(?:^|\.)key$", re.IGNORECASE)
# Such as `blocks.10.c_proj2.weight`, `val/top-1` and `meta-llama/Llama-3.1-8B`.
_COMPOUND_NAME = re.compile(r"(?:(?:[A-Za-z]+\d{0,4}|\d{1,4}[A-Za-z]{0,2})(?:[._/:@-]+|$))+")
_MAX_NAME_LENGTH = 100
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_WORDS, _LONG_RUN = re.compile(r"[\w./]+"), re.compile(r"[A-Za-z]{20}")

# The last group of each pattern is the secret. To limit backtracking, every repetition is bounded or starts only once
# in a word.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[a-z]-[\w-]{10,})",
        r"\b(A[KS]IA[0-9A-Z]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}|ya29\.[\w-]{20,})",
        r"(?<![\w-])(eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,})",
        r"://[^/\s:@\"']{0,200}:([^/\s\"']{1,500})@",
        r"://([\w-]{16,200})@",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{16,})",
        r"(?i)\bauthorization[\"']?: [\"']?(?:basic|bearer|token) +([\w.~+/=-]{8,})",
        r"(?i)\bbearer +([\w.~+/=-]{16,})",
        r"(?i)[?&](?:sig|[\w-]{0,20}(?:key|signature|token|secret|password|credential))=([^\s&\"'{}]{8,})",
        # Connection strings. A format field or a variable is not a value.
        r"(?i)(?:;|(?<![\w-])(?=\w{3,8}=[^\s;\"']{1,200};\S))(?:pwd|password)=(?![{%$/])([^\s;\"']{3,200})",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:\\n|[A-Za-z0-9+/=\s]){16,})",
    )
]
_HINT = "(?:token|secret|pass|credential|key|auth|pwd)"
# A name, then its value: in quotes after = or :, bare after them, or as the next word of a command.
_NAMED_VALUE = re.compile(
    rf"{_HINT}[\w-]{{0,24}}(?P<separator>"
    r"""(?:["']?\]?(?:: ?str)?\s{0,4}[=:]|["'],)\s{0,4}b?(?P<quote>["'])(?=(?P<quoted>[^\n]{1,500}?)(?P=quote))"""
    r"""|(?:=|: | )(?=(?P<bare>[\w+/~!@#$%^-]{6,500}=*)(?![\w.(\[])))""",
    re.IGNORECASE,
)
_TRAILING_NAME = re.compile(r"[\w.-]*$")
_LOGIN_ARGUMENT = re.compile(r"\blogin(?: --?[a-z-]{1,20}){0,4} ([^\s\"';]{8,500})")


def is_credential(name: str, value: str, is_setting: bool = False) -> bool:
    """Whether `value` is a secret, given its `name`.

    `is_setting` is for an environment variable or an option, where "token" rarely means a vocabulary token.
    """
    name = name[-_MAX_NAME_LENGTH:]
    if not value or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _CERTAIN_NAME.search(name) or (is_setting and _SETTING_NAME.search(name)):
        return not entropy.is_absolute_path(value)
    if _AMBIGUOUS_NAME.search(name) or name == "login":
        return is_password_like(value)
    return bool(_LIKELY_NAME.search(name)) and len(value) >= MIN_SECRET_LENGTH and _is_opaque(value)


def is_password_like(value: str) -> bool:
    """Whether `value` is a secret where its context only suggests one. Names, templates and URLs are not."""
    if (
        len(value) < MIN_SECRET_LENGTH
        or value[0] in "-$%<["
        or re.search(r"[\s{]|://|\.[a-z]{2,12}$", value)
        or entropy.is_absolute_path(value)
    ):
        return False
    is_name = _COMPOUND_NAME.fullmatch(value) and not ("-" in value and re.search(r"\d{3}", value))
    return entropy.is_random(value, MIN_SECRET_LENGTH) or (_is_opaque(value) and not is_name)


def is_credential_name(name: str) -> bool:
    return bool(_CERTAIN_NAME.search(name) or _LIKELY_NAME.search(name))


def is_plain_words(value: str) -> bool:
    """Whether `value` is like `attention_mask` or `eval/loss`, which code may also use as a name."""
    has_few_digits = sum(map(str.isdigit, value)) < 3
    return (
        bool(_WORDS.fullmatch(value)) and has_few_digits and not (_LONG_RUN.search(value) or entropy.is_random(value))
    )


def find_credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yields the spans of the credentials in `text`, recognised by their format or by the preceding name."""
    for pattern in _SECRET_PATTERNS:
        yield from (match.span(match.lastindex or 0) for match in pattern.finditer(text))
    yield from (match.span(1) for match in _LOGIN_ARGUMENT.finditer(text) if is_password_like(match[1]))
    for match in _NAMED_VALUE.finditer(text):
        group, end = "quoted" if match["quoted"] else "bare", match.start("separator")
        name = _TRAILING_NAME.findall(text[max(0, end - _MAX_NAME_LENGTH) : end])[0]
        is_option, value = name.startswith("--"), match[group]
        if not is_option and (match["separator"] == " " or "," in match["separator"]):
            continue
        # An unquoted word is a variable in source code, and a placeholder in help text.
        if (group == "quoted" or _is_opaque(value)) and not (is_option and value.startswith("-")):
            yield from [match.span(group)] if is_credential(name, value, is_option) else ()


def _is_opaque(value: str) -> bool:
    is_name = is_plain_words(value) or ("/" in value and _COMPOUND_NAME.fullmatch(value))
    return not (is_name or value.isdecimal() or entropy.is_absolute_path(value) or len(value.split()) > 2)
