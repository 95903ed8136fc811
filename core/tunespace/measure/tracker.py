"""TVM's RPC tracker: where it is, and which servers it has."""

import os
import struct
from collections import Counter
from dataclasses import dataclass

from tvm.rpc import base

from tunespace.errors import TunespaceError
from tunespace.measure.site import connect, split_address


@dataclass(frozen=True)
class Tracker:
    address: tuple[str, int]
    key: str

    @staticmethod
    def named(address: str | None, key: str | None) -> "Tracker":
        """The tracker at `address`.

        What is left out, or given as `env`, comes from the variables that TVM's tools read.
        """
        host, port, default_key = (os.getenv(f"TVM_TRACKER_{part}", "").strip() for part in ("HOST", "PORT", "KEY"))
        if address is None or address.strip().lower() == "env":
            if not host:
                raise TunespaceError("no tracker is named; pass --rpc HOST:PORT, or set TVM_TRACKER_HOST and _PORT")
            address = f"[{host}]" if ":" in host else host
        return Tracker(split_address(address, "an RPC tracker", port), (key or default_key).strip())

    def __str__(self) -> str:
        return f"the RPC tracker at {self.address[0]}:{self.address[1]}"

    def servers(self) -> Counter[str]:
        """The number of servers that are registered under each key."""
        return self._summary()[0]

    def free_servers(self) -> int:
        return self._summary()[1]

    def _summary(self) -> tuple[Counter[str], int]:
        with connect(self.address, "RPC tracker") as link:
            try:
                link.sendall(magic := struct.pack("<i", base.RPC_TRACKER_MAGIC))
                if base.recvall(link, len(magic)) != magic:
                    raise ValueError
                base.sendjson(link, [base.TrackerCode.SUMMARY])
                _, summary = base.recvjson(link)
                keys = Counter(server["key"].removeprefix("server:") for server in summary["server_info"])
                return keys, summary["queue_info"].get(self.key, {}).get("free", 0)
            except (OSError, ValueError, KeyError, TypeError):
                host, port = self.address
                raise TunespaceError(
                    f"what listens at {host}:{port} does not answer as an RPC tracker; give the tracker's port, "
                    "not a server's"
                ) from None
