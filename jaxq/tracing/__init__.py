"""Running a function that was written for floats on quantized weights.

`wrapping` traces the function, and `interpreter` evaluates the trace with a `view` in place of each
weight. An operation on a view has one of the `rules`, and ends in one of the `products`. `rows`
watches what becomes of the rows that are taken out as floats, with the help of their `sources`.
"""
