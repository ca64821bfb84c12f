"""The licence of a source's weights, for the plan and the model card."""

import re

from mlx_hyds.converter.source import Source
from mlx_hyds.models import architecture_of

_CARD_KEY = re.compile(rb"""(?m)^(license(?:_name|_link)?): *["']?([\w./:%-]+)["']?\s*$""")


def licence_metadata(source: Source) -> dict[str, str]:
    """The licence keys of the source's model card, or else those of its architecture's release."""
    card = source.checkpoint.files.read_small("README.md") or b""
    stated = {key.decode(): value.decode() for key, value in reversed(_CARD_KEY.findall(card))}
    if "license" in stated or (licence := architecture_of(source.config).licence) is None:
        return stated
    return {"license": "other", "license_name": licence.hub_name, "license_link": licence.link}


def licence_in_words(source: Source) -> str | None:
    if licence := architecture_of(source.config).licence:
        return f"{licence.title}, which binds conversions too: {licence.link}"
    stated = licence_metadata(source)
    return stated.get("license_name") or stated.get("license")
