"""The pages' templates. Every value is escaped."""

import functools
from importlib import resources

import jinja2


def _number(value: float | None, layout: str = ".4f") -> str:
    return "n/a" if value is None else format(value, layout)


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        loader=jinja2.FunctionLoader(_source),
    )
    environment.filters |= {"n": _number, "duration": _duration}
    return environment.get_template(name)


def _source(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")
