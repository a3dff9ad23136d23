"""The operator's log: one line a record, as text or as JSON."""

import json
import logging

from sidestep.model.record import printable
from sidestep.model.times import format_time


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_time(record.created, "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(*, verbose: bool, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _OneLine("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("sidestep").setLevel(logging.DEBUG if verbose else logging.INFO)
