"""A model's sizes and tensors, checked against each other."""

import re
from pathlib import Path

from ptxgen import UsageError
from ptxgen.llm.gguf_file import Metadata, Tensor, read_gguf
from ptxgen.llm.layers import Layers
from ptxgen.llm.metadata import ModelSizes
from ptxgen.llm.models import ARCHITECTURES
from ptxgen.llm.text.special_tokens import stop_tokens

__all__ = ["Model", "Tensor", "load"]


def load(path: str | Path) -> "Model":
    """Open a GGUF file, or any part of a split one. Its weights are mapped, and read only when used."""
    metadata, tensors = read_gguf(path)
    parts = metadata.read("split.count", int, 1)
    if parts > 1 and (match := re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", str(path), re.I | re.S)):
        tensors = {}
        for number in range(parts, 0, -1):  # The first has the model's metadata.
            metadata, more = read_gguf(f"{match[1]}-{number:05}{match[2]}")
            tensors = more | tensors
    model = Model(metadata, tensors)
    model.path = None if parts > 1 else Path(path).absolute()
    return model


class Model(ModelSizes):
    """A model's hyperparameters and weights, from metadata and tensors that have GGUF's names."""

    def __init__(self, metadata: dict[str, object], tensors: dict[str, Tensor]) -> None:
        name = Metadata(metadata).read("general.architecture", str)
        if name not in ARCHITECTURES:
            supported = ", ".join(ARCHITECTURES)
            raise UsageError(f"the architecture {name!r:.40} is not supported. Use a model of: {supported}.")
        self.forward, self.rope, has_draft_layers = ARCHITECTURES[name]
        super().__init__(Metadata(metadata), tensors, has_draft_layers)
        self.path: Path | None = None
        """The one file that it was loaded from, if any."""
        # A pass that launches nothing shows which tensors and keys the architecture takes.
        trace = Layers(self, min(self.context, 2), 1, "f32")
        trace.begin(is_decode=True)
        self.forward(trace)
        # Unsupported tensors come first, since a matrix under another name explains a missing one.
        if unused := self.tensors.keys() - trace.used:
            raise UsageError(f"the model has a tensor {min(unused)!r:.80}, which is not supported.")
        if trace.faults:
            raise UsageError(trace.faults[0])
        self.keys.warn_of_unread()

    @property
    def nbytes(self) -> int:
        return sum(tensor.data.nbytes for tensor in self.tensors.values())

    @property
    def stop(self) -> set[int]:
        """`Tokenizer.stop`, also for a tokenizer that is not supported. Without a vocabulary it is empty."""
        return stop_tokens(self.metadata)
