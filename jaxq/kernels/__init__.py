"""Products of activations `[M, K]` and one packed matrix, none of which builds the float matrix.

`strategy` picks a kernel from `rows`, `tiles` or `hopper`, by the settings in `cpus` and within a
`budget` of memory. `primitive` makes them one operation that `vmap` and `grad` understand. A
kernel's `q` is a matrix with its packed axis first, as it is stored.
"""
