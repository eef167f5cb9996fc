"""Small messages between the hosts of joined processes, through the coordinator's store.

Unlike a collective, a message waits for no device, and its sender does not wait for the receivers.
Every process makes the same calls in the same order, so a running number names each message.
"""

import functools
import hmac
import itertools
import pickle
import secrets
from collections.abc import Collection
from typing import Any

import jax

from dsa_jax.sharding import hosts, watch

_numbers = itertools.count()
_WAIT_MS = 1000  # Ctrl-C takes effect between two waits.
_SIGNAL = "dsa-jax/signal"


def send(value: Any, sender: int, receivers: Collection[int] | None = None) -> Any:
    """Returns the sender's value in the receivers, and their own in other processes.

    The receivers are all other processes by default.
    """
    name, secret, process = _next_name(), _secret(), jax.process_index()
    if receivers is None:
        receivers = set(range(jax.process_count())) - {sender}
    if process == sender:
        _put(name, value, secret)
    return _take(name, len(receivers), secret) if process in receivers else value


def exchange(value: Any) -> list[Any]:
    """Every process's value, in the order of their ids."""
    names, secret = [_next_name() for _ in range(jax.process_count())], _secret()
    own = names[jax.process_index()]
    _put(own, value, secret)
    return [value if name == own else _take(name, len(names) - 1, secret) for name in names]


class Signal:
    """An event that one process sets and another polls. Setting a later one clears it."""

    def __init__(self) -> None:
        self._name = _next_name()

    def set(self) -> None:
        hosts.store().key_value_set(_SIGNAL, self._name, allow_overwrite=True)

    def is_set(self) -> bool:
        try:
            return hosts.store().key_value_try_get(_SIGNAL) == self._name
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return False


def _next_name() -> str:
    watch.count_joint_call()
    return f"dsa-jax/message/{next(_numbers)}"


@functools.cache
def _secret() -> bytes:
    """Anyone who reaches the coordinator can write to its store, so pickles are signed."""
    return hosts.from_first(secrets.token_bytes(32))


def _signature(name: str, data: bytes, secret: bytes) -> bytes:
    return hmac.digest(secret, f"{name} ".encode() + data, "sha256")


def _put(name: str, value: Any, secret: bytes) -> None:
    data = pickle.dumps(value)
    hosts.store().key_value_set_bytes(name, _signature(name, data, secret) + data)


def _take(name: str, readers: int, secret: bytes) -> Any:
    """Waits for a message. The last of its readers deletes it."""
    store, signed = hosts.store(), None
    while signed is None:
        try:
            signed = store.blocking_key_value_get_bytes(name, _WAIT_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
    if readers == 1 or store.key_value_increment(f"{name}/readers", 1) == readers:
        store.key_value_delete(name)  # With the entries under it.
    signature, data = signed[:32], signed[32:]
    if not hmac.compare_digest(signature, _signature(name, data, secret)):
        raise RuntimeError(f"{name} in the coordinator's store is not from a process of this job")
    return pickle.loads(data)
