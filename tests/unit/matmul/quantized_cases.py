"""One configuration of each kind, at a size that wraps every ring twice and gives a CTA several tiles."""

import pytest

import ptxgen
from ptxgen.formats import FORMATS, QuantizedFormat

QUANTIZED = [name for name, format in FORMATS.items() if isinstance(format, QuantizedFormat)]

_CONFIGS = [
    ("sm_90a", "wgmma,tile=8x128x256,swap", 12),
    ("sm_90a", "wgmma,tile=48x64x256,swap,split_k=2", 50),
    ("sm_90a", "wgmma,tile=32x128x256,stages=3,swap,stream_k", 40),
    ("sm_90a", "wgmma,tile=16x128x256,swap,dynamic", 20),
    ("sm_90a", "wgmma,tile=16x64x256,split_k=5,blocks=3,swap,in_cluster", 13),
    ("sm_90a", "wgmma,tile=32x128x256,stages=3,blocks=2,swap,stream_k", 30),
    ("sm_90a", "wgmma,tile=256x128x256,swap", 70),
    ("sm_80", "mma,tile=64x256x256,part=64x32,stages=3", 70),
    ("sm_80", "mma,tile=32x64x256,part=16x16,stages=4,stream_k", 40),
    ("sm_75", "mma,tile=16x128x256,part=16x16,split_k=2", 20),
]
each_config = pytest.mark.parametrize(
    "target, config, m", _CONFIGS, ids=[config for _, config, _ in _CONFIGS]
)


def build(target, **parameters):
    return ptxgen.build(
        "QuantizedGemm", target=target, **{"format": "q4_k", "n": 136, "k": 1280, **parameters}
    )
