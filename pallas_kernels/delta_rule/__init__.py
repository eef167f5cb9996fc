"""The gated delta rule of DeltaNet layers, in float32. It has no kernel: every device runs XLA.

For each head, a row updates the state matrix M and reads its output from it:

    M = exp(decay) * M;   M += k (beta * (v - M^T k))^T;   out = M^T q

The bracket is the row's *update*. It depends only on earlier rows, so a chunk's updates are one
triangular solve, and any prefix of them can be folded into M later. A row whose `decay` and `beta`
are 0 changes nothing.
"""

from dsa_jax.pallas_kernels.delta_rule.reference import Chunk, Inputs, fold, one_row, prepare, read

__all__ = ["Chunk", "Inputs", "fold", "one_row", "prepare", "read"]
