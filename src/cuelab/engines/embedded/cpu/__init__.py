"""Numba kernels for the CPU.

`simd` gives Numba a vector type, and `multiply` builds one matrix-product kernel from it. `linear`
and `attention` use that kernel, and `delta_rule` advances recurrent states. `layer` joins them,
with `norms` and `rope`, into a whole decoder layer, and `swaps` puts them in place of a model's own
modules.

Every sum is taken in a fixed order, so a row's result is the same whatever shares its batch.
"""
