"""Reads the step and the training stage from the name of a checkpoint or a hub branch."""

import re

_NUMBER = r"(\d+)(k\b|k_)?"
_STEP_PATTERNS = [  # by priority
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:step|iter|iteration|update)s?[-_=]?{_NUMBER}",
        rf"(?:checkpoint|ckpt|\bba)[-_=]?{_NUMBER}",
        rf"(?:^|[-_]|model|weights|epoch=?){_NUMBER}(?:\.[a-z]+)*$",
    )
]
_NOT_A_STEP = re.compile(
    r"\d+\.\d+|(?:version|rank|run|seed|trial|shard|stage|phase|of)[-_]?\d+|^geom-.*", re.IGNORECASE
)
_STAGE = re.compile(r"(?<![a-z])(?:stage|phase|ingredient)[-_]?\d+", re.IGNORECASE)
_TEMPORARY_NAME = re.compile(r"^\.|^te?mp[-_]|[-_.](te?mp|part|partial|incomplete)$", re.IGNORECASE)


def find_step(*names: str) -> int | None:
    """Return the step in the components `names` of a path, or None. An inner component takes precedence."""
    for pattern in _STEP_PATTERNS:
        for name in reversed(names):
            if match := pattern.search(_NOT_A_STEP.sub("#", name)):
                return int(match[1]) * (1000 if match[2] else 1)
    return None


def find_stage(name: str) -> str:
    """Return the stage in a name such as `stage2-ingredient1-step1000`, or an empty string."""
    return "-".join(_STAGE.findall(name))


def is_temporary(name: str) -> bool:
    """Return whether `name` is hidden, or is one that writers use before they rename a complete checkpoint."""
    return bool(_TEMPORARY_NAME.search(name))
