"""One SQLite file of measurements, each committed as it is made. Reading it needs no TVM and no plugin."""

from tunespace.store.records import Key, Record, Summary
from tunespace.store.store import DEFAULT_PATH, Store

__all__ = ["DEFAULT_PATH", "Key", "Record", "Store", "Summary"]
