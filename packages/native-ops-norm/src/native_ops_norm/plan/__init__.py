"""Whether to take a call, and with which kernels. Pure, and free of the DSL.

`softmax`, `layer` and `group` read the ops' arguments, and `layout` finds their rows. `rows`,
`columns`, `transposing` and `gradients` each add the launch of the kernel of that name to a plan.
`batch` reads batch norm's arguments, and `channels` adds its launches. `losses` has the plans of
cross-entropy, and `cross_entropy` the autograd function that one of them answers with.

A row's bits depend on that row alone, as aten's do. So the order of its additions is chosen by its
length and dtype, never by the number of rows, their strides, their alignment or the number of SMs.
Whether we take a call may not depend on those either, since aten adds in another order.
"""
