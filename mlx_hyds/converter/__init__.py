"""The converter: a release becomes an MLX model, in bounded memory and resumably.

`convert` opens a `source`, makes a `plan`, and fills the `output` folder by one of two routes.
`slices` streams each weight through `quantize` on its own. `calibrate` runs text through each
layer first, and quantizes it for the inputs that it saw.
"""
