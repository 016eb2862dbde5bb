"""Optional optimized implementations of `OrganNet`'s layers. The layers themselves never import these.

Each must save 15% of time or memory, as measured by `python -m benchmarks.kernels`.
"""
