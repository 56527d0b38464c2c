"""From a call to its launches. Nothing here imports the DSL.

`resize`, `pool` and `pad` check their arguments and describe their `windows`, and `resample` makes
the launch for all three. `sample` is `grid_sample`. `convolve` checks a convolution's arguments,
and leaves its launches to `depthwise` or `stem`.
"""
