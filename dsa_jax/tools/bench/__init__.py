"""The measurements behind `dsa-jax bench`.

`run` runs the `workloads` on a `Driver`, which is dsa-jax (`own_driver`) or vLLM (`vllm_driver`).
`measure` has their timers. `kernels` and `indexers` time single operations.
"""
