"""Which of a model's matrices are FP8, and how their scales are laid out."""

import dataclasses
import functools
import itertools
import re

from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE

PATTERN_PREFIX = "re:"


@dataclasses.dataclass(frozen=True)
class Fp8Format:
    """The defaults are Qwen's format, which `quantization="fp8"` makes too.

    Attributes:
        block: The rows and the columns of a matrix that share a scale. None is all of them.
        scale_suffix: Follows a tensor's name to name its scales.
        weight_only: The checkpoint asks that activations are not rounded.
        ignored: The modules that the config lists as not quantized. Each is a dotted part of a
            name, or a regular expression after "re:".
        stored: The tensors that the files hold in FP8, or None until the files are opened.
    """

    block: tuple[int | None, int | None] = (GROUP_SIZE, GROUP_SIZE)
    scale_suffix: str = "_scale_inv"
    weight_only: bool = False
    ignored: tuple[str, ...] = ()
    stored: tuple[str, ...] | None = None

    @property
    def per_channel(self) -> bool:
        """Whether a whole row has one scale."""
        return self.block[1] is None

    @property
    def fits_matmul(self) -> bool:
        """Whether `scaled_matmul` can take these scales. If not, the weights must be widened."""
        return self.per_channel or all(n and n % GROUP_SIZE == 0 for n in self.block)

    def is_fp8(self, name: str) -> bool:
        """Whether a projection's tensor is FP8: by the files if they are open, or by the config."""
        if self.stored is not None:
            return name in self._stored_names
        module = name.removesuffix(".weight")
        (names, patterns), parts = self._ignored, module.split(".")
        runs = itertools.combinations(range(len(parts) + 1), 2)
        is_named = any(".".join(parts[first:last]) in names for first, last in runs)
        return not is_named and not any(re.match(pattern, module) for pattern in patterns)

    @functools.cached_property
    def _ignored(self) -> tuple[frozenset[str], list[str]]:
        """The entries that name a run of a module's parts, and those that are patterns."""
        patterns = [x for x in self.ignored if x.startswith(PATTERN_PREFIX)]
        names = frozenset(self.ignored).difference(patterns)
        return names, [x.removeprefix(PATTERN_PREFIX) for x in patterns]

    @functools.cached_property  # With experts there are tens of thousands.
    def _stored_names(self) -> frozenset[str]:
        return frozenset(self.stored or ())
