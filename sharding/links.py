"""Copies arrays from one device to another, within a process or between two."""

import contextlib
import datetime
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import transfer
from jax.sharding import SingleDeviceSharding
from jaxtyping import Array, Shaped

from dsa_jax.pallas_kernels.common.dispatch import default_device
from dsa_jax.sharding import hosts, messages

_TIMEOUT = datetime.timedelta(seconds=60)  # After this, a copy that only one end began is dropped.


class Piece(NamedTuple):
    """An array on its way. Outside the sender's process, `data` is only a shape and a dtype."""

    data: Any
    sender: jax.Device
    receiver: jax.Device


class Link:
    """Between the devices of one process."""

    def copy(self, piece: Piece) -> Shaped[Array, "..."] | None:
        """Starts a copy, within a `stage`. Only the receiver's process gets the result."""
        return jax.device_put(piece.data, piece.receiver)

    def stage(self) -> contextlib.AbstractContextManager[None]:
        """Work that fails in every process if it fails in one."""
        return contextlib.nullcontext()

    def in_any_process(self, condition: bool) -> bool:
        return condition


class _ProcessLink(Link):
    """Over JAX's transfer server, which takes its sockets only once it is needed.

    It gives wrong values if the two ends shard an array differently. So it only ever gets the
    array of a single device.
    """

    def __init__(self) -> None:
        address = f"{hosts.own_host()}:0"
        self._server = transfer.start_transfer_server(default_device().client, address, [address])
        addresses = messages.exchange(self._server.address())
        self._connect = functools.cache(lambda process: self._server.connect(addresses[process]))
        self._stages, self._copies = itertools.count(), itertools.count()

    def copy(self, piece: Piece) -> Shaped[Array, "..."] | None:
        (data, sender, receiver), number = piece, next(self._copies)
        deadline = datetime.datetime.now() + _TIMEOUT
        if sender.process_index == jax.process_index():
            self._server.await_pull(number, data, timeout=deadline)
        if receiver.process_index != jax.process_index():
            return None
        shape = jax.ShapeDtypeStruct(
            data.shape, data.dtype, sharding=SingleDeviceSharding(receiver)
        )
        return self._connect(sender.process_index).pull(number, shape, timeout=deadline)

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        # Numbered afresh, since a failure leaves the processes at different copies.
        self._copies, own = itertools.count(next(self._stages) << 24), None
        try:
            yield
        except Exception as error:
            own = str(error)
        for process, failure in enumerate(messages.exchange(own)):
            if failure is not None:
                raise RuntimeError(f"in process {process}: {failure}")

    def in_any_process(self, condition: bool) -> bool:
        return any(messages.exchange(condition))


@functools.cache
def open_link() -> Link:
    """This process's link. With several processes, all must call it together."""
    return _ProcessLink() if hosts.joined() else Link()
