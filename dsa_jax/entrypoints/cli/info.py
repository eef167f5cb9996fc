"""`dsa-jax info`."""

import collections
from typing import Annotated

from dsa_jax.entrypoints.cli.flags import MODEL, EngineFlags, with_flag_groups
from dsa_jax.errors import RefusalError


@with_flag_groups
def info(*, model: Annotated[str | None, MODEL] = None, engine: EngineFlags) -> None:
    """Show the device and its kernels, and what each device would hold, without loading weights."""
    import jax

    from dsa_jax.pallas_kernels.common import dispatch
    from dsa_jax.runtime import backends
    from dsa_jax.runtime.memory import fit_memory, footprint
    from dsa_jax.runtime.runner_config import resolve_options
    from dsa_jax.sharding.memory import format_bytes, free_bytes

    def show(name: str, value: str) -> None:
        print(f"{name:<10} {value}")

    if model is None and engine != EngineFlags():
        raise RefusalError("these options describe a model: add --model")
    options = None if model is None else resolve_options(model, **engine.keywords())
    device, kernels = dispatch.default_device(), backends.describe(options)
    show("jax", jax.__version__)
    show("device", f"{device.device_kind}, {format_bytes(free_bytes(device))} free")
    for i, (operation, backend) in enumerate(kernels.items()):
        show("" if i else "kernels", f"{operation}: {backend}")
    if hint := backends.install_hint():
        show("install", hint)
    if options is None:
        return
    config, limits, sparse = options.config, options.limits, options.sparse
    show(
        "model",
        f"{config.model_type}, {config.layers} layers, {config.heads}/{config.kv_heads} heads of "
        f"{config.head_dim}, vocabulary {config.vocab:,}, {config.max_positions:,} positions",
    )
    if sparse is not None:
        roles = collections.Counter(
            sparse.layer_roles(config.layers)[i] for i in config.attention_layers
        )
        show(
            "sparse",
            f"top_k {sparse.top_k}, from position {sparse.dense_length:,}; "
            + ", ".join(f"{n} {r}" for r, n in roles.items()),
        )
    if draft := options.draft:
        kind = "Domino" if draft.config.domino else "DFlash"
        show(
            "draft", f"{kind}, {draft.config.body.layers} layers, {limits.round_rows} rows a round"
        )
    try:
        held = [mesh.local_devices for mesh in options.meshes()]
    except ValueError as absent:  # A mesh is often planned on a smaller host than it runs on.
        held = [[device]] * len(options.sides)
        show("not here", str(absent))
    for name, side, devices in zip(("mesh", "prefill"), options.sides, held, strict=False):
        side = fit_memory(side, devices, len(held) > 1)
        mesh, needs, pages = side.mesh, footprint(side, len(held) > 1), side.limits.num_pages
        if mesh.size > 1 or options.prefill:
            show(name, f"{mesh}. Each of its {mesh.size} devices, if like this one, holds:")
        show("weights", f"{format_bytes(needs.weights)} in {options.dtype}")
        show("workspace", format_bytes(needs.workspace))
        if needs.states:
            show("states", f"{format_bytes(needs.states)}: {side.limits.max_num_seqs} sequences")
        tokens = pages * side.limits.page_size
        total = f" ({tokens * mesh.dp:,} over {mesh.dp} replicas)" if mesh.dp > 1 else ""
        show(
            "cache",
            f"{format_bytes(pages * needs.page)}: {pages:,} pages, {tokens:,} tokens{total}",
        )
