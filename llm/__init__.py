"""A decoder for GGUF models that runs on ptxgen's kernels alone. `docs/guides/generate.md` is the guide."""

from ptxgen.llm.decoder import Decoder, Sampling
from ptxgen.llm.model import Model, Tensor, load
from ptxgen.llm.plan import Plan
from ptxgen.llm.text.tokenizer import Tokenizer

__all__ = ["Decoder", "Model", "Plan", "Sampling", "Tensor", "Tokenizer", "load"]
