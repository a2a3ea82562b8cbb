"""Writes docs/api.md from the docstrings and the metric specs: python scripts/generate_reference.py"""

import inspect
import re
from pathlib import Path

import geomcallback
from geomcallback.metrics.registry import METRIC_SPECS

PATH = Path(__file__).parents[1] / "docs/api.md"
FIRST_NAMES = ["GeomCallback", "GeomMonitor"]
TABLE_HEADINGS = {"Args": "argument", "Attributes": "attribute", "Raises": "raises"}


def format_docstring(value):
    """Convert Google-style sections to Markdown tables."""
    introduction, *sections = re.split(r"^(\w+):\n", inspect.getdoc(value), flags=re.MULTILINE)
    parts = [introduction.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        items = [" ".join(item.split()) for item in re.split(r"^ {4}(?=\S)", body, flags=re.MULTILINE) if item.strip()]
        if title in TABLE_HEADINGS:
            rows = ["| `{}` | {} |".format(*item.replace("|", "\\|").split(": ", 1)) for item in items]
            parts.append("\n".join([f"| {TABLE_HEADINGS[title]} | |", "|---|---|", *rows]))
        else:
            parts.append(f"{title}: {' '.join(items)}")
    return "\n\n".join(parts)


def format_call(name, function):
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return f"`{name}{inspect.Signature([x for x in parameters if x.name != 'self'])}`"


def iter_members(name, value):
    for member_name, member in vars(value).items():
        if not member_name.startswith("_") and member_name not in ("state_key",) and inspect.getdoc(member):
            if isinstance(member, property):
                yield f"`{name}.{member_name}`: {format_docstring(member)}"
            elif inspect.isfunction(member) and member.__doc__:
                yield f"{format_call(f'{name}.{member_name}', member)}: {format_docstring(member)}"


def build_reference():
    parts = ["# API reference", "`scripts/generate_reference.py` writes this page from the docstrings."]
    for name in FIRST_NAMES + [name for name in geomcallback.__all__ if name not in FIRST_NAMES]:
        value = getattr(geomcallback, name)
        parts.append(f"## {name}")
        if inspect.isfunction(value) or name in FIRST_NAMES:
            parts.append(format_call(name, value))
        parts.append(format_docstring(value))
        parts += iter_members(name, value) if inspect.isclass(value) else ()
    rows = [f"| `{spec.tag}` | {spec.meaning} | {spec.healthy} |" for spec in METRIC_SPECS]
    note = "A named set repeats the tags of its documents with its name in the middle, as in `geom/news/corr_dim`."
    parts += ["## Tags", note, "\n".join(["| tag | meaning | healthy |", "|---|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(build_reference())
