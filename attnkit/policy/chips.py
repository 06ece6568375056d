"""The names that people have for chips."""

import re

OTHER_DEVICES = ("cpu", "mps", "xpu", "npu", "hpu", "xla", "mtia", "mlu", "musa")
"""Devices other than NVIDIA's and AMD's go by torch's name, as vendor and as architecture."""

_CARDS_OF = {
    "sm60": "P100",
    "sm61": "P40 GTX1060 GTX1070 GTX1080",
    "sm70": "V100",
    "sm75": "T4 RTX2060 RTX2070 RTX2080",
    "sm80": "A30 A100 A800",
    "sm86": "A10 A10G A40 RTXA5000 RTXA6000 RTX3060 RTX3070 RTX3080 RTX3090",
    "sm89": "L4 L20 L40 L40S RTX4060 RTX4070 RTX4080 RTX4090",
    "sm90": "H20 H100 H200 H800 GH200",
    "sm100": "B100 B200 GB200",
    "sm103": "B300 GB300",
    "sm120": "RTX5060 RTX5070 RTX5080 RTX5090",
    "sm121": "GB10",
    "gfx908": "MI100",
    "gfx90a": "MI210 MI250 MI250X",
    "gfx942": "MI300 MI300A MI300X MI325X",
    "gfx950": "MI350X MI355X",
    "gfx1100": "RX7900XT RX7900XTX",
    "gfx1201": "RX9070 RX9070XT",
}
CARDS = {card: arch for arch, cards in _CARDS_OF.items() for card in cards.split()}
# The words of a full name, as `nvidia-smi` or torch prints it, that do not change the architecture.
_BRAND_OR_EDITION = re.compile(
    "NVIDIA|AMD|TESLA|GEFORCE|INSTINCT|RADEON|TI|SUPER|LAPTOP|GPU|PCIE|NVL|OAM"
    "|SXM[0-9]?|HBM[0-9]E?|[0-9]+GB"
)


def architecture_of(text: str) -> str:
    """`sm90` for `NVIDIA H100 PCIe` or `sm_90`, `gfx942` for `gfx942:xnack-`. It checks nothing."""
    name = text.partition(":")[0].strip()
    words = re.split("[ _-]", name.upper())
    card = "".join(word for word in words if not _BRAND_OR_EDITION.fullmatch(word))
    return CARDS.get(card, name.lower().replace("sm_", "sm"))
