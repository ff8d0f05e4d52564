"""Keeping keys, tokens and passwords out of everything that is stored.

A job's config never holds a secret. It holds `<secret:NAME>`, where NAME is an environment variable, and the
value is put back only in the arguments of the `_target_` that needs it. A secret that was typed, or written
in a file, is exported under a name made from its key.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ddp_suite.errors import UserError
from ddp_suite.runs.keys import Trait, has_trait

_MARKER = re.compile(r"<secret:(\w+)>")
_URI_USER = re.compile(r"(?<=://)(?:[^/\s]+|[^/\s:]+:(?!\d+/)\S*)(?=@)")
_URI_PARAMETER = re.compile(
    r"(?i)((?<=[?&;])[\w-]*(?:password|pwd|token|secret|api_?key|sig|signature)=|(?<!\S)password=)([^&;\s]+)"
)
_SECRET_NAME = re.compile(
    r"(^|_)(\w*password|passwd|passphrase|secrets?|credentials?|webhook|api_?keys?)(_|$)"
    r"|(^|_)(db|smtp|mail|email|ftp|proxy|user|admin)_pass$"
    r"|(^|_)((api|access|auth)?token|auth|authorization|pwd)$"
    r"|(^|_)(access|private|license|account|subscription)_?key(_id)?$"
)
_HARMLESS_NAME = re.compile(
    r"_(file|path|dir|name)$|(^|_)(cls|class|mask|pad|bos|eos|unk|sep|dist|reg)_token$"
)
_SECRET_SECTIONS = {"secrets", "credentials", "auth", "tokens", "api_keys"}
_SHORTEST_IN_TEXT = 5  # A shorter one would be found inside ordinary words.
_SHORTEST_UNMISTAKABLE = 16
_in_use: set[str] = set()

StandIn = Callable[[str], str]
"""From a variable's name to the text that refers to it."""


def hide_credentials(text: str) -> str:
    """In any URI that the text holds."""
    return _URI_PARAMETER.sub(r"\1***", _URI_USER.sub("***", text))


def scrubbed(text: str) -> str:
    """For logs and errors, where the user's code may quote a secret that it was given."""
    for secret in sorted(_in_use, key=len, reverse=True):
        if len(secret) >= _SHORTEST_IN_TEXT:
            text = text.replace(secret, "***")
    return hide_credentials(text)


def holds_secret(value: object) -> bool:
    return bool(_MARKER.search(str(value)))


def without_variable_names(text: str) -> str:
    """Where a secret comes from does not make a job another one."""
    return _MARKER.sub("<secret>", text)


def concealed(
    config: dict[str, Any], raw: object = None, keep: Callable[[str, str], object] = os.environ.__setitem__
) -> dict[str, Any]:
    """With a marker for each secret. `raw` is the config before its interpolations were resolved.

    `keep` is given the variable and the value of each secret that is not in the environment yet.
    """
    names = re.findall(r"oc\.env:\s*['\"]?(\w+)", str(raw))
    referred_to: dict[str, str] = {os.environ[name]: name for name in names if os.environ.get(name)}
    known = {
        value: name
        for value, name in referred_to.items()
        if _is_secret_variable(name) or hide_credentials(value) != value
    }

    def variable_for(key: str, secret: str) -> str:
        if secret not in referred_to:
            keep(_variable_of(key), secret)
        known[secret] = referred_to.get(secret, _variable_of(key))
        _in_use.add(secret)
        return known[secret]

    config = _in_interpolations(config, raw, known)
    config = _replaced(config, "", lambda key, secret: _marker(variable_for(key, secret)), _marker)
    return dict(_in_interpolations(config, raw, known))  # Those that refer to a key that is a secret.


def as_interpolations(value: Any, key: str = "") -> Any:
    """With `${oc.env:NAME}` for each secret, for what Hydra itself writes down."""

    def exported(key: str, secret: str) -> str:
        if "${" in secret:
            return secret
        os.environ[_variable_of(key)] = secret
        return _interpolation(_variable_of(key))

    return _replaced(value, key, exported, _interpolation)


def revealed(value: Any, key: str) -> Any:
    """With each secret in place of its marker."""

    def look_up(key: str, variable: str) -> str:
        if variable not in os.environ:
            setting = re.sub(r"\.\d+(\..*)?$", "", key)  # An item of a list is set with the whole list.
            raise UserError(
                f"{key} holds a secret, which is never stored. "
                f"Export {variable}, or add {setting}=... to the command."
            )
        _in_use.add(os.environ[variable])
        return os.environ[variable]

    def reveal(key: str, leaf: Any) -> Any:
        return _MARKER.sub(lambda found: look_up(key, found[1]), leaf) if isinstance(leaf, str) else leaf

    return _map_leaves(value, key, reveal)


def _marker(variable: str) -> str:
    return f"<secret:{variable}>"


def _interpolation(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _variable_of(key: str) -> str:
    return "DDP_SUITE_SECRET_" + re.sub("[^A-Z0-9]", "_", key.upper())


def _words(name: str) -> str:
    """`X-Api-Key` is `x_api_key`, and `apiKey` is `api_key`."""
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_words(name))) and not _HARMLESS_NAME.search(_words(name))


def _is_secret_variable(name: str) -> bool:
    if name.startswith(_variable_of("")):
        return True
    return name != "PWD" and (_is_secret_name(name) or _is_doubtful_name(name))


def _is_doubtful_name(name: str) -> bool:
    """`WANDB_KEY` is a secret's name, and `RUN_KEY` and `label_key` are not."""
    is_ours = name.startswith(_variable_of(""))
    return _words(name).rpartition("_")[2] in ("key", "pass") and not (is_ours or _is_secret_name(name))


def _secrets_at(key: str, variables: Mapping[str, str]) -> Mapping[str, str]:
    """ddp-suite has no use for a secret in its own paths and names, which settles a doubtful name."""
    if not has_trait(key, Trait.NEVER_SECRET):
        return variables
    return {secret: name for secret, name in variables.items() if not _is_doubtful_name(name)}


def _is_secret_setting(key: str, value: object) -> bool:
    if type(value) not in (str, int) or value in ("", "???") or key.endswith("_target_"):
        return False
    *sections, name = [part for part in key.split(".") if not part.isdigit()] or [""]
    if re.fullmatch(r"-?[\d.]{1,7}", str(value)):  # A count or a rate, such as n_token=3.
        return _is_secret_name(name) and bool(re.search("pass|pwd", _words(name)))
    if _is_secret_name(name) or (isinstance(value, str) and _SECRET_SECTIONS & set(sections)):
        return True
    is_opaque = re.fullmatch(r"(?=.*\d)\S{12,}", str(value))
    return _is_doubtful_name(name) and bool(is_opaque)


def _map_leaves(value: Any, key: str, change: Callable[[str, Any], Any]) -> Any:
    prefix = f"{key}." if key else ""
    if isinstance(value, Mapping):
        return {name: _map_leaves(inner, f"{prefix}{name}", change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_map_leaves(inner, f"{prefix}{number}", change) for number, inner in enumerate(value)]
    return change(key, value)


def _replaced(value: Any, key: str, hide: Callable[[str, str], str], stand_in: StandIn) -> Any:
    """`hide` gives the text for a secret, from a key that is its alone."""
    # The shell may have put a variable's value into the command, under any key.
    exported = {
        secret: name
        for name, secret in os.environ.items()
        if len(secret) >= _SHORTEST_UNMISTAKABLE
        and not secret.startswith("/")
        and _is_secret_variable(name)
        and not name.startswith(_variable_of(""))
    }

    def replace(key: str, leaf: Any) -> Any:
        if isinstance(leaf, str):
            leaf = _substituted(leaf, _secrets_at(key, exported), stand_in)
        if _is_secret_setting(key, leaf) and not holds_secret(leaf):
            return hide(key, str(leaf))
        return _in_uris(leaf, key, hide) if isinstance(leaf, str) else leaf

    return _map_leaves(value, key, replace)


def _in_uris(text: str, key: str, hide: Callable[[str, str], str]) -> str:
    """The host and the path stay, since they tell one job from another."""
    keys = itertools.chain([key], (f"{key}.part{number}" for number in itertools.count(2)))

    def hidden(secret: str) -> str:
        return hide(next(keys), secret) if secret and not holds_secret(secret) else secret

    def user(found: re.Match[str]) -> str:
        name, colon, password = found[0].partition(":")
        if colon and not found[0].startswith(("<secret:", "${")):
            return f"{name}:{hidden(password)}"
        is_token = text[: found.start()].endswith(("http://", "https://"))
        return hidden(found[0]) if is_token else found[0]

    return _URI_PARAMETER.sub(lambda found: found[1] + hidden(found[2]), _URI_USER.sub(user, text))


def _in_interpolations(value: Any, raw: Any, variables: Mapping[str, str], key: str = "") -> Any:
    """Only there: a password such as `data` must not be taken out of a path that was written in full."""
    if isinstance(raw, Mapping) and isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {
            name: _in_interpolations(inner, raw.get(name), variables, f"{prefix}{name}")
            for name, inner in value.items()
        }
    if isinstance(raw, list) and isinstance(value, list):
        return [_in_interpolations(*pair, variables, key) for pair in zip(value, raw, strict=True)]
    if "${" not in str(raw):
        return value
    variables = _secrets_at(key, variables)
    return _map_leaves(
        value, "", lambda _, leaf: _substituted(leaf, variables, _marker) if isinstance(leaf, str) else leaf
    )


def _substituted(text: str, variables: Mapping[str, str], stand_in: StandIn) -> str:
    """`variables` has each secret's. Markers that are there already stay whole."""
    secrets: Iterable[str] = (
        secret
        for secret in variables
        if secret in text and (len(secret) >= _SHORTEST_IN_TEXT or secret == text)
    )
    if not (secrets := sorted(secrets, key=len, reverse=True)):
        return text
    _in_use.update(secrets)
    pattern = "|".join([_MARKER.pattern, *map(re.escape, secrets)])
    return re.sub(pattern, lambda found: found[0] if found[1] else stand_in(variables[found[0]]), text)
