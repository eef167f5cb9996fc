"""Copies arrays from one device to another, within a process or between two."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import transfer
from jax.sharding import make_single_device_sharding
from jaxtyping import Array, Shaped

from dsa_jax.pallas_kernels.common.dispatch import default_device
from dsa_jax.sharding import hosts, messages


class Piece(NamedTuple):
    """An array on its way. Outside the sender's process, `data` is only a shape and a dtype."""

    data: Any
    sender: jax.Device
    receiver: jax.Device


class Link:
    """Between the devices of one process."""

    def offer(self, pieces: list[Piece]) -> None:
        """The senders' half of a copy. Call it in the stage just before that of `receive`."""

    def receive(self, pieces: list[Piece]) -> list[Shaped[Array, "..."]]:
        """Those of the offered pieces that go to this process, on their new devices."""
        return [jax.device_put(piece.data, piece.receiver) for piece in pieces]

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
        self._stages = 0

    def offer(self, pieces: list[Piece]) -> None:
        for i, (data, sender, _) in enumerate(pieces):
            if sender.process_index == jax.process_index():
                self._server.await_pull(self._stages << 32 | i, data)

    def receive(self, pieces: list[Piece]) -> list[Shaped[Array, "..."]]:
        # It comes a stage later, since a pull of something that was never offered does not end.
        arrays, offered = [], self._stages - 1
        for i, (data, sender, receiver) in enumerate(pieces):
            if receiver.process_index == jax.process_index():
                sharding = make_single_device_sharding(receiver)
                shape = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding)
                arrays.append(self._connect(sender.process_index).pull(offered << 32 | i, shape))
        return jax.block_until_ready(arrays)

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        self._stages, own = self._stages + 1, None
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
