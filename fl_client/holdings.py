"""What is one client's own, in a process that may host many."""

from typing import NamedTuple

from fedkeel.v1 import federation_pb2 as pb
from fl_client.data.shelf import Shelf
from fl_client.outbox import Outbox


class Holdings(NamedTuple):
    caller: pb.Caller
    data: Shelf
    outbox: Outbox
    app_parts: tuple[str, ...] = ()
