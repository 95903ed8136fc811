"""The stores that plugins bring."""

import warnings
from collections.abc import Iterable, Iterator

from tunespace.api import ShippedRecords
from tunespace.errors import TunespaceError
from tunespace.store.store import Store


def open_shipped(shipped: Iterable[ShippedRecords]) -> Iterator[Store]:
    """Each store in turn, open for reading. One that cannot be read costs a warning, and only its own records."""
    for each in shipped:
        try:
            store = Store(each.path)
        except TunespaceError as error:
            warnings.warn(f"the shipped records {each.name} are left out: {error}", stacklevel=1)
            continue
        with store:
            yield store
