"""Keeps compiled programs on disk between runs."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from dsa_jax.common.warn import warn
from dsa_jax.sharding import hosts


def enable_compile_cache() -> None:
    """Gives JAX's persistent cache a folder, unless the user has set one or switched it off."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    if hosts.joined():
        # Only process 0 writes. A host that cannot see its folder would wait for it to compile too.
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dsa-jax"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        warn(
            f"compiled programs will not be kept: cannot make {folder} ({error.strerror}). "
            "Set JAX_COMPILATION_CACHE_DIR."
        )
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX has already looked once, if it has compiled anything.
