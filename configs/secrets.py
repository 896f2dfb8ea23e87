"""Keeps secrets out of logs, reports and saved configs."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|token|credential|key|connection_string|auth|signature|cookie"
    r"|(^|[._])sas([._]|$)|Env\.",
    re.IGNORECASE,
)
# Any text may hold a secret, as Java options and connection strings do. So text is saved only
# under names that are known to hold something else.
_PUBLIC_NAME = re.compile(
    r"(^|[._-])(endpoint|endpoint_url|region|region_name|project|profile|account_name|host|impl"
    r"|master|deployMode|queue|name|namespace|image|dir|packages|serializer|extensions|codec"
    r"|timeZone|bindAddress|style|mode)$"
)
_SIZE_OR_SWITCH = re.compile(r"-?\d{1,12}(\.\d+)?\s?[a-z]{0,3}|true|false", re.IGNORECASE)


def redact(text: str) -> str:
    """Removes passwords, tokens and signed queries from the URLs in a text."""
    text = re.sub(r"(?<=://)[^/\s:@]+:[^/\s@]+@", "", text)
    # A Spark Connect address has its token, and any other header, after a semicolon.
    text = re.sub(r"(sc://[^\s;]+);[^\s,'\"\]}]*", r"\1", text)
    # Outside HTTP a `?` may be a glob's, so it starts a query only if `name=` follows it.
    return re.sub(r"(https?://[^\s?]+|://[^\s?]+(?=\?[\w-]+=))\?[^\s,'\"\]}]+", r"\1", text)


def without_secrets(options: dict[str, Any], prefix: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the Spark or fsspec options that are safe to save, and the keys of the others."""
    kept, left_out = {}, []
    for name, value in options.items():
        if _SECRET_NAME.search(name):
            left_out.append(f"{prefix}.{name}")
        elif isinstance(value, dict):
            kept[name], inner = without_secrets(value, f"{prefix}.{name}")
            left_out += inner
        elif value is None or _PUBLIC_NAME.search(name) or _SIZE_OR_SWITCH.fullmatch(str(value)):
            kept[name] = value
        else:
            left_out.append(f"{prefix}.{name}")
    return kept, left_out
