"""Chooses the number of pages, and any sizes that the user left open, so that an engine fits."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from dsa_jax.common.memory_share import LARGE_SHARE, SHARE_VARIABLE
from dsa_jax.errors import RefusalError
from dsa_jax.models.layers.state_pages import pages_for_a_state
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.runtime.allocator_gaps import GAP_BYTES
from dsa_jax.runtime.device_memory import DeviceMemory, format_bytes
from dsa_jax.runtime.footprint import footprint, state_bytes
from dsa_jax.runtime.limits import (
    CHUNKS_ON_THEIR_WAY,
    MODEST_MODEL_LEN,
    SPAN_ROWS,
    STATES_TO_ADMIT,
    TRANSFER_CHUNK_TOKENS,
    Limits,
)
from dsa_jax.runtime.runner_config import ROUNDED_FORMATS, RunnerConfig

SIZES = "num_pages", "max_model_len", "max_num_seqs", "max_num_batched_tokens"

_HOST_CACHE_BYTES = 1 << 30  # A CPU's memory is everyone's, so its cache stays modest.
# Batches shrink to the first of these before they shrink further.
_MODEST = {"max_num_seqs": 16, "max_num_batched_tokens": 1024}
_SMALLEST = {"max_num_seqs": 1, "max_num_batched_tokens": 128}
_FEWER_SEATS = 192, 128, 64, 32, 16
_SHORTEST_CONTEXT = 1024
# A step of this many sequences no longer waits for the weights. They need pages for these tokens.
_MANY_SEQUENCES, _TOKENS_FOR_EACH = 384, 512
_SNAPSHOT_SHARE = 0.25  # Of the memory that is left when one sequence of the full length fits.
_USEFUL_SNAPSHOTS = 16  # Even to an engine with fewer seats, whose chats take turns.
_POOLED_SNAPSHOTS = 64  # With more, those of short requests would crowd out long prompts' pages.
_MOST_WASTE = 3  # A state uses only a page's keys and values, so it takes more than its size.
_LEAST_CHUNKS = 128  # In each tier.
_LARGER_SHARE = f"set {SHARE_VARIABLE}={LARGE_SHARE} before JAX starts"


def fit_memory(
    configs: Sequence[RunnerConfig],
    memories: Sequence[DeviceMemory],
    given: Collection[str],
    lengthens: bool = True,
) -> list[RunnerConfig]:
    """Each mesh's config with its number of pages, and with other sizes if it needs them.

    `given` names the settings that the user chose. Those do not change, except that a model with
    a state for each sequence may get a lower `max_num_seqs`. With `lengthens`, a default
    `max_model_len` grows last, towards the model's own, so that it costs no other size anything.
    """
    fitted = []
    for config, memory in zip(configs, memories, strict=True):
        config = _with_host_tier(_with_states_in_pages(config, memory), memory)
        if (smaller := _shrink(config, memory.free, given)) is None:
            raise RefusalError(_refusal(config, memory, given))
        if "max_num_seqs" not in given:
            smaller = _with_fewer_seats(_with_more_seats(smaller, memory), memory)
        fitted.append(smaller)
    fitted = _with_length(fitted, min(config.limits.max_model_len for config in fitted))
    # Only the last mesh prefills, so the other has no use for snapshots.
    fitted[-1] = _with_snapshots(fitted[-1], memories[-1])
    fitted = list(map(_with_chunks, fitted, memories))
    if lengthens and "max_model_len" not in given:
        fitted = _with_length(fitted, min(map(_spare_length, fitted, memories)))
    return [
        config.with_limits(num_pages=config.limits.num_pages or _default_pages(config, memory))
        for config, memory in zip(fitted, memories, strict=True)
    ]


def _with_length(configs: list[RunnerConfig], length: int) -> list[RunnerConfig]:
    return [config.with_limits(max_model_len=length) for config in configs]


def _spare_length(config: RunnerConfig, memory: DeviceMemory) -> int:
    """The longest `max_model_len` that the pages allow. A CPU keeps the one that it has."""
    limits, most = config.limits, config.model.max_positions
    if memory.host_devices or limits.max_model_len < MODEST_MODEL_LEN:
        return limits.max_model_len
    room = footprint(config.with_limits(max_model_len=most)).pages_within(memory.free - GAP_BYTES)
    if room < limits.num_pages:  # A longer context can need more workspace.
        return limits.max_model_len
    fitting = _context_in(limits.num_pages or room, limits)
    return most if fitting >= most else max(fitting - fitting % 1024, limits.max_model_len)


def describe_shrinking(wanted: Limits, fitted: Limits, memory: DeviceMemory) -> str | None:
    """A warning about the sizes that `fit_memory` lowered, or None if it lowered none."""
    changes = [
        f"{name} is {getattr(fitted, name):,} (not {getattr(wanted, name):,})"
        for name in SIZES
        if getattr(fitted, name) < getattr(wanted, name)
    ]
    if not changes:
        return None
    advice = f". For more room, {_LARGER_SHARE}" if memory.unclaimed else ""
    return f"to fit in {format_bytes(memory.free)}, {', '.join(changes)}{advice}"


def _pages_needed(limits: Limits) -> int:
    """Those that the user asked for, or else enough for one sequence of the full length."""
    tokens = limits.pages_for(limits.cached_positions(limits.max_model_len) + 1)
    return limits.num_pages or tokens + STATES_TO_ADMIT * limits.state_pages


def _with_states_in_pages(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    """With `num_pages`, all pages are for tokens. On a CPU, XLA would alter a state's bits."""
    limits, (_, cp, tp) = config.limits, config.mesh
    if not limits.has_state or limits.num_pages or memory.host_devices:
        return config
    shapes = config.with_limits(state_pages=1).cache_shapes(pages=1, seats=1)
    pages = pages_for_a_state(shapes, tp, cp)
    is_wasteful = pages * footprint(config).page > _MOST_WASTE * state_bytes(config)
    return config if is_wasteful else config.with_limits(state_pages=pages)


def _with_host_tier(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    if not (memory.host_cache and config.limits.prefills and config.limits.enable_prefix_caching):
        return config
    page, state = footprint(config).page, state_bytes(config)
    if memory.host_cache < page + state:
        raise RefusalError(
            f"host_cache_gib leaves {format_bytes(memory.host_cache)} for each device, and the "
            f"shortest prefix takes {format_bytes(page + state)}: raise it, or set it to 0"
        )
    return config.with_limits(
        host_pages=memory.host_cache // page, snapshot_pages=cdiv(state, page)
    )


def _shrink(config: RunnerConfig, free: int, given: Collection[str]) -> RunnerConfig | None:
    """The largest sizes that fit, or None. A shorter context is the last resort."""
    open_sizes = [name for name in _MODEST if name not in given]
    if config.limits.has_state and "max_num_seqs" in given:
        open_sizes.append("max_num_seqs")
    to_modest = list(_halvings(config, open_sizes, _MODEST))
    from_modest = list(_halvings(to_modest[-1], open_sizes, _SMALLEST))

    for candidate in to_modest:
        needs, limits = footprint(candidate), candidate.limits
        # Seats are of no use if their states leave too few pages for their sequences.
        fair_share = 0 if limits.num_pages else needs.states // needs.page
        if needs.pages_within(free) >= max(_pages_needed(limits), fair_share):
            return candidate
    for candidate in from_modest:
        if footprint(candidate).pages_within(free) >= _pages_needed(candidate.limits):
            return candidate
    if "max_model_len" not in given and not config.limits.num_pages:
        for candidate in from_modest:
            length = _context_in(footprint(candidate).pages_within(free), candidate.limits)
            if length >= _SHORTEST_CONTEXT:
                return candidate.with_limits(max_model_len=length)
    return None


def _with_more_seats(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    """More sequences at a time, if the cache can hold them and a seat costs little."""
    limits = config.limits
    if memory.host_devices or limits.has_state or config.draft:
        return config
    larger = config.with_limits(max_num_seqs=_MANY_SEQUENCES)
    fitting = footprint(larger).pages_within(memory.free - GAP_BYTES)
    useful = limits.pages_for(_MANY_SEQUENCES * _TOKENS_FOR_EACH)
    is_roomy = fitting >= _pages_needed(limits) and (limits.num_pages or fitting) >= useful
    return larger if is_roomy else config


def _with_fewer_seats(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    """Gives up seats for whose states there are no pages. With a draft, each takes much memory."""
    limits, pages = config.limits, footprint(config).pages_within(memory.free)
    fewer = max((seats for seats in _FEWER_SEATS if seats < limits.max_num_seqs), default=0)
    if not fewer or fewer * limits.state_pages <= pages:
        return config
    return _with_fewer_seats(config.with_limits(max_num_seqs=fewer), memory)


def _halvings(
    config: RunnerConfig, names: list[str], floors: dict[str, int]
) -> Iterator[RunnerConfig]:
    """`config`, and then ever smaller ones. Each halves the size that saves the most memory."""
    while True:
        yield config
        halved = [
            config.with_limits(**{name: max(getattr(config.limits, name) // 2, floors[name])})
            for name in names
            if getattr(config.limits, name) > floors[name]
        ]
        if not halved:
            return
        config = min(halved, key=lambda candidate: footprint(candidate).fixed)
        rows = config.limits.max_num_batched_tokens
        config = config.with_limits(max_num_batched_tokens=rows - rows % SPAN_ROWS)


def _context_in(pages: int, limits: Limits) -> int:
    """The longest `max_model_len` that these pages hold."""
    for_tokens = pages - STATES_TO_ADMIT * limits.state_pages
    return for_tokens * limits.page_size - (limits.round_rows - 1)


def _with_snapshots(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    """Gives recurrent states a share of the prefix cache, which is off if none of them fits."""
    limits, needs = config.limits, footprint(config)
    if not (limits.has_state and limits.enable_prefix_caching):
        return config
    spare = memory.free - needs.fixed - _pages_needed(limits) * needs.page
    if memory.host_devices:
        spare = min(spare, _HOST_CACHE_BYTES // memory.host_devices)
    fitting = int(spare * _SNAPSHOT_SHARE) // (needs.states // limits.max_num_seqs)
    useful = (
        _POOLED_SNAPSHOTS if limits.state_pages else max(limits.max_num_seqs, _USEFUL_SNAPSHOTS)
    )
    count = min(fitting, useful)
    return config.with_limits(num_snapshots=count, enable_prefix_caching=count > 0)


def _with_chunks(config: RunnerConfig, memory: DeviceMemory) -> RunnerConfig:
    """Large chunks move the quickest, but the device must have room for those on their way."""
    limits = config.limits
    if not limits.host_pages:
        return config
    spare = footprint(config).pages_within(memory.free) - _pages_needed(limits)
    tiers = limits.num_pages or _default_pages(config, memory), limits.host_pages
    sizes = TRANSFER_CHUNK_TOKENS // limits.page_size, min(tiers) // _LEAST_CHUNKS
    return config.with_limits(chunk_pages=max(min(*sizes, spare // CHUNKS_ON_THEIR_WAY), 1))


def _default_pages(config: RunnerConfig, memory: DeviceMemory) -> int:
    """A replica gets all the pages that are free and that its sequences could use."""
    limits, needs = config.limits, footprint(config)
    if memory.host_devices:
        modest = _HOST_CACHE_BYTES // memory.host_devices // needs.page
        spare = min(needs.pages_within(memory.free), modest)
    else:
        spare = needs.pages_within(memory.free - GAP_BYTES)
    longest = _pages_needed(limits)
    return max(longest, min(spare, longest * limits.max_num_seqs))


def _refusal(config: RunnerConfig, memory: DeviceMemory, given: Collection[str]) -> str:
    needs, limits = footprint(config), config.limits
    setting = "num_pages" if limits.num_pages else "max_model_len"
    cache = format_bytes(_pages_needed(limits) * needs.page)
    return (
        f"the model does not fit in memory: {memory.name} has {format_bytes(memory.free)} free, "
        f"and it needs {format_bytes(needs.weights)} for weights, up to "
        f"{format_bytes(needs.workspace + needs.states)} to work in and {cache} of cache for "
        f"{setting}={getattr(limits, setting)}. To make it fit, "
        f"{next(_cures(config, memory, given), 'use a smaller model')}"
    )


def _cures(config: RunnerConfig, memory: DeviceMemory, given: Collection[str]) -> Iterator[str]:
    """Single changes that would make the model fit, with the least drastic first."""
    if memory.unclaimed and _shrink(config, memory.free + memory.unclaimed, given):
        yield _LARGER_SHARE
    for name in reversed(SIZES):
        others = [setting for setting in given if setting != name]
        trial = config.with_limits(num_pages=0) if name == "num_pages" else config
        if name in given and (fitted := _shrink(trial, memory.free, others)):
            pages = footprint(fitted).pages_within(memory.free)
            value = pages if name == "num_pages" else getattr(fitted.limits, name)
            yield f"lower {name} to {value}"
    for rounding in () if config.model.is_quantized else ROUNDED_FORMATS:
        if _shrink(dataclasses.replace(config, quantization=rounding), memory.free, given):
            yield f'quantize its weights with --quantization {rounding} (quantization="{rounding}")'
    for tp in (size for size in config.valid_tp_sizes() if size > config.mesh.tp):
        if _shrink(config.with_limits(mesh=config.mesh._replace(tp=tp)), memory.free, given):
            yield f"spread it over more devices with tp={tp}"
