"""Upgrades stored history lines and checkpoint states to the current format version."""

from collections.abc import Callable, Mapping

from geomcallback.history.schema import JsonObject

VERSION = 2
type Migration = Callable[[JsonObject], JsonObject]


def _migrate_line_from_1(line: JsonObject) -> JsonObject:
    match line["type"]:
        case "header":
            return line | {"protocol": line["protocol"] | dict.fromkeys(("name", "source", "requested_context"))}
        case "probe":
            measured_documents = list(range(len(line["document_dimensions"])))
            unknown: JsonObject = {"document_losses": [], "training_loss": None, "tokens_seen": None, "alert_level": 0}
            return line | unknown | {"measured_documents": measured_documents}
        case "alert":
            return line | {"severity": "critical", "action": "Roll back to the last healthy checkpoint."}
    return line


def _migrate_state_from_1(state: JsonObject) -> JsonObject:
    # Version 1 noted Lightning's last.ckpt among its checkpoints, and every save overwrites that file.
    checkpoints = {path: step for path, step in state["checkpoints"].items() if not path.endswith("last.ckpt")}
    return state | dict.fromkeys(("step", "tokens_seen", "signals", "health_row_length")) | {"checkpoints": checkpoints}


# By the version that each one reads. It writes the next version.
LINE_MIGRATIONS: dict[int, Migration] = {1: _migrate_line_from_1}
STATE_MIGRATIONS: dict[int, Migration] = {1: _migrate_state_from_1}


def migrate(stored: Mapping[str, object], migrations: Mapping[int, Migration], source: str) -> JsonObject:
    """Return `stored` in the current version. Raises ValueError, naming `source`, for an unknown version."""
    version = stored.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"{source} has format version {version!r}, and this release reads 1 to {VERSION}: upgrade geomcallback"
        )
    current = dict(stored)
    for step in range(version, VERSION):
        current = migrations[step](current)
    return current
