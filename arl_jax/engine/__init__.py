"""The inference engine: a paged KV cache and continuous batching.

`tick` is the device's part, a pure function of fixed shapes. The host decides what goes
into each tick (`scheduler`), and owns the page tables (`pages`). `session` joins them.
"""
