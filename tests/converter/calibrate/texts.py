"""Releases that can read text, and a text for them."""

import mlx_hyds
from devtools.releases import LAYOUTS, load, small_release
from devtools.stand_ins import write_chat_files

TEXT = """\
The quick survey found 1,204 otters (up 7%) along the river; "good news," said Zoë.
for n in range(10):
    print({"square": n ** 2})
河边的柳树发芽了。Vexed by jumbled PDFs, we quit @ 5:30!
"""


def literate_release(folder, layout, **options):
    small_release(folder, layout, bos_token_id=0, **options)
    write_chat_files(folder, LAYOUTS[layout])
    return folder


def whole_model(folder, scratch):
    """All of it at once in float32, by the path that generation takes."""
    mlx_hyds.convert(folder, scratch, dequantize=True, dtype="float32", quiet=True)
    return load(scratch)
