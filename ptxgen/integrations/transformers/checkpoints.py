"""Finding the packed matrices of a safetensors checkpoint, and the module that each belongs to."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

import ptxgen
from ptxgen import UsageError, Weight

_OUR_MARKS = re.compile("layout|format")
_OTHERS_MARKS = re.compile("qweight|scales|weight_(packed|scale|scale_inv)|.*_proj_(blocks|scale.*)")
"""The names of the tensors that show a matrix to be packed."""
_OF_STACKED_EXPERTS = re.compile(r"(gate_up|up|down)_proj")
_ROLES = ("gate", "up", "down")


class PackedMatrix(NamedTuple):
    nbytes: int
    read: Callable[[], tuple[Weight, Any]]
    """Reads the weights into host memory, and gives them with their bias unless they hold it themselves."""


PackedLayers = dict[str, dict[str, PackedMatrix]]
"""The packed matrices, by the module's name and then by role. A linear layer's role is "weight". Experts
have "gate", "up" and "down", or "gate_up" in place of the first two."""


class SafetensorsCheckpoint:
    """`config` is the `quantization_config` of the checkpoint's writer, or None if ptxgen saved it."""

    def __init__(
        self, files: Sequence[str], config: Mapping[str, Any] | None, settings: Mapping[str, Any]
    ) -> None:
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise UsageError("ptxgen reads packed weights only from .safetensors files.")
        self._config, self._settings = config, settings
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._files

    def layers(self, model: Any) -> PackedLayers:
        destinations = _Destinations(model, has_own_names=self._config is None)
        found: dict[tuple[str, str], dict[int | None, list[str]]] = defaultdict(dict)
        for name, keys in self._packed_groups().items():
            destination = destinations.of_own(name) if self._config is None else destinations.of(name, keys)
            if destination:
                module, role, expert = destination
                found[module, role][expert] = keys
        layers: PackedLayers = defaultdict(dict)
        for (module, role), experts in found.items():
            if None not in experts and experts.keys() != set(range(len(experts))):
                raise UsageError(f"{module}: some of the experts are missing, or are not quantised.")
            nbytes = sum(self._files[key].get_tensor(key).nbytes for keys in experts.values() for key in keys)
            layers[module][role] = PackedMatrix(nbytes, functools.partial(self._read, experts))
        return dict(layers)

    def _packed_groups(self) -> dict[str, list[str]]:
        """The keys of each packed matrix, by the name that its weights would have as floats."""
        groups, packed = defaultdict(list), set()
        for key, file in self._files.items():
            prefix, _, own = key.rpartition(".")
            stacked = _OF_STACKED_EXPERTS.match(own)
            groups[name := f"{prefix}.{stacked[0] if stacked else 'weight'}"].append(key)
            # Codes whose scales have a name that we do not know must not pass for floats.
            is_codes = key == name and file.get_slice(key).get_dtype()[:2] in ("F8", "I8", "U8")
            if is_codes or (_OUR_MARKS if self._config is None else _OTHERS_MARKS).fullmatch(own):
                packed.add(name)
        if self._config is not None and not packed:
            method = self._config.get("quant_method")
            raise UsageError(f"ptxgen finds no weights that it can read in this {method!s:.40} checkpoint.")
        return {name: keys for name, keys in groups.items() if name in packed}

    def _read(self, experts: Mapping[int | None, list[str]]) -> tuple[Weight, Any]:
        def tensors(keys: list[str]) -> dict[str, torch.Tensor]:
            return {key.rpartition(".")[2]: self._files[key].get_tensor(key) for key in keys}

        if self._config is None:
            state = tensors(experts[None])
            format = (
                bytes(state.pop("format").tolist()).decode(errors="replace") if "format" in state else None
            )
            module = ptxgen.pytorch.WeightModule.from_state_dict(state, format)
            return module.as_weight(), module.bias
        given = (
            tensors(experts[None]) if None in experts else [tensors(experts[i]) for i in range(len(experts))]
        )
        return Weight.from_checkpoint(given, self._config, **self._settings), None


def conversions_sparing(names: Sequence[str], conversions: list[Any]) -> list[Any]:
    """The conversions that rename none of `names`. Each remembers what it matched, so copies are tried."""
    trials = zip(conversions, copy.deepcopy(conversions), strict=True)
    return [each for each, trial in trials if all(trial.rename_source_key(name)[1] is None for name in names)]


class _Destinations:
    """Finds the module that a checkpoint's tensor belongs to, by transformers' conversions for the model."""

    def __init__(self, model: Any, has_own_names: bool) -> None:
        self.model, self.state = model, model.state_dict()
        conversions = conversions_sparing([*self.state] * has_own_names, get_model_conversion_mapping(model))
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def of(self, name: str, keys: list[str]) -> tuple[str, str, int | None] | None:
        """The module, the role and the expert, or None for a part that this model leaves out."""
        target, pattern = self._renamed(name, self.converters)
        if target not in self.state:
            return self._absent(name, target)
        module, _, own = target.rpartition(".")
        roles = {"gate_up_proj": ["gate", "up"], "up_proj": ["gate"], "down_proj": ["down"]}.get(own)
        # Only MXFP4 says which way round the matrices of transposed experts are stored.
        is_transposed = getattr(self.model.get_submodule(module), "is_transposed", False)
        is_plain = not is_transposed or any(key.endswith("_blocks") for key in keys)
        if pattern is None and is_plain:
            return module, "_".join(roles or [own]), None
        converter = next((each for each in self.converters if pattern in each.source_patterns), None)
        if converter and roles and is_plain and len(roles) == len(converter.source_patterns):
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            if steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(roles)]:
                expert = int(re.findall(r"\.(\d+)\.", name)[-1])
                return module, roles[converter.source_patterns.index(pattern)], expert
        raise UsageError(
            f"transformers rearranges {name} for this model, which cannot be done to packed weights."
        )

    def of_own(self, name: str) -> tuple[str, str, None] | None:
        """ptxgen saves under the model's own names, with a module for each role of its experts."""
        if (target := self._renamed(name, [])[0]) in self.state:
            return target.removesuffix(".weight"), "weight", None
        experts, _, role = name.removesuffix(".weight").rpartition(".")
        if role in _ROLES and (down := self._renamed(f"{experts}.down_proj", [])[0]) in self.state:
            return down.removesuffix(".down_proj"), role, None
        return self._absent(name, target)

    def _renamed(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        target, pattern = rename_source_key(
            name, self.renamings, converters, self.model.base_model_prefix, self.state
        )
        return (name, None) if target not in self.state and name in self.state else (target, pattern)

    def _absent(self, name: str, target: str) -> tuple[str, str, None] | None:
        """A whole layer or tower may be left out, as those for multi-token prediction are."""
        module, prefix = self.model, self.model.base_model_prefix
        for part in (target if hasattr(module, prefix) else target.removeprefix(f"{prefix}.")).split("."):
            if part not in module._modules:
                break
            module = module._modules[part]
        if isinstance(module, PreTrainedModel | torch.nn.ModuleList):
            return None
        raise UsageError(f"the checkpoint has packed weights for {name}, and this model has no such layer.")
