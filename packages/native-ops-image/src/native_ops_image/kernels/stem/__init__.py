"""A *stem*: the half-precision convolution of an image that has only a few channels.

It is a matrix product of the filters and each pixel's taps, on the tensor cores. A warp gathers the
taps straight from the image into the registers that the product reads, so the image is never
unfolded, padded or transposed in memory. A *quad* is four neighbouring lanes.
"""
