"""ptxgen as one of transformers' quantisation methods. `docs/guides/transformers.md` defines what it saves.

transformers loads the floats, and the quantizer reads the packed layers, one at a time. Until then a buffer
of their size holds their place, so that a `device_map` is planned for what the model will really take.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import ptxgen
from ptxgen import FORMATS, UsageError
from ptxgen.integrations.transformers import recognition, swapping
from ptxgen.integrations.transformers.checkpoints import (
    PackedLayers,
    PackedMatrix,
    SafetensorsCheckpoint,
    conversions_sparing,
)
from ptxgen.integrations.transformers.modules import ExpertsForm, QuantizedEmbedding, QuantizedExperts

_VERSION = 1
"""The version of the format in which models are saved. Raise it whenever that format changes."""


class PtxgenConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, quant_method: str = "ptxgen", version: int = _VERSION, **others: Any) -> None:
        if version != _VERSION or others:
            found = f"version {version!r:.20}" if version != _VERSION else f"the setting {min(others)!r:.40}"
            raise UsageError(f"this model was saved with {found}, which this ptxgen cannot read. Upgrade it.")
        self.quant_method, self.version = "ptxgen", _VERSION
        self.source: Any = None

    @classmethod
    def reading(cls, source: Callable[[Any], Any]) -> Self:
        """`source` opens a checkpoint that another tool wrote, given the files that transformers found."""
        config = cls()
        config.source = source
        return config

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "version": self.version}

    def __deepcopy__(self, memo: Any) -> Self:
        """transformers copies a model's config while it loads, and a source may hold a mapped file."""
        return self


class PtxgenQuantizer(HfQuantizer):  # type: ignore[misc]
    is_compileable = True
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        self._chooses_attention = config._attn_implementation is None
        return config

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise UsageError("ptxgen does not shard a transformers model. Use a device_map.")
        source, self.quantization_config.source = self.quantization_config.source, None
        checkpoint = source(checkpoint_files) if source else SafetensorsCheckpoint(checkpoint_files, None, {})
        self._layers: PackedLayers = checkpoint.layers(model)
        self._own_names = list(model.state_dict()) if self._layers and not source else []
        self._heads = _untie(model, self._layers, checkpoint)
        self._layers |= {head: self._layers[table] for head, table in self._heads.items()}
        self._forms = {name: _experts_form(model, name, roles) for name, roles in self._layers.items()}
        for name, roles in self._layers.items():
            _add_placeholder(model.get_submodule(name), sum(matrix.nbytes for matrix in roles.values()))
        _expect_keys_of(model, self._layers)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        return conversions_sparing(self._own_names, weight_conversions)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        swapping.require_whole_weights(model)
        decoded = []
        for name in list(self._layers):
            module, roles, form = model.get_submodule(name), self._layers.pop(name), self._forms.pop(name)
            device = module._buffers.pop("placeholder").device
            try:
                new = _experts(module, roles, form) if form else self._layer(model, name, roles, device)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from None
            if new is module:
                decoded.append(module.to(device))
            else:
                swapping.replace(model, name, new.to(device))
        swapping.warn_of(decoded, "cannot use packed weights, so theirs are decoded to floats")
        swapping.fuse(model)
        if self._chooses_attention:
            model.set_attn_implementation("ptxgen")
        return model

    def _layer(self, model: Any, name: str, roles: dict[str, PackedMatrix], device: torch.device) -> Any:
        """A linear layer or an embedding. Any other module gets the decoded weights, and is given back."""
        module = model.get_submodule(name)
        table = getattr(model.get_submodule(self._heads.get(name, name)), "table", None)
        if table is None or table.weight.device != device:
            weight, bias = roles["weight"].read()
            table = ptxgen.pytorch.QuantizedLinear(weight, bias=bias)
        _restore_parameters(module)
        linear = recognition.linear_matrix(module)
        _check(table, (module.weight if linear is None else linear).shape, getattr(module, "bias", None))
        if not recognition.is_read_from_outside(model, name):
            if linear is not None:
                return table
            if (scale := recognition.embedding_scale(module)) is not None:
                return QuantizedEmbedding(table, torch.tensor(scale, dtype=module.weight.dtype))
        floats = torch.from_numpy(table.as_weight().dequantize())
        floats = floats.T if linear is not None and linear is not module.weight else floats
        dtype = module.weight.dtype
        module.weight = torch.nn.Parameter(floats.to(dtype).contiguous())
        if table.bias is not None:
            module.bias = torch.nn.Parameter(table.bias.to(dtype))
        return module

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        modules = dict(model.named_modules(remove_duplicate=False))
        packed = {
            name: each for name, each in modules.items() if isinstance(each, ptxgen.pytorch.WeightModule)
        }
        if not packed:
            return None, {}
        model._weight_conversions = []  # they would cut and transpose blocks as if those were floats
        state = {
            key: value for key, value in model.state_dict().items() if key.rpartition(".")[0] not in packed
        }
        tables = {each.table: name for name, each in modules.items() if isinstance(each, QuantizedEmbedding)}
        for name, module in packed.items():
            own = module.state_dict()
            if module.format in FORMATS:
                own["format"] = torch.tensor([*module.format.encode()], dtype=torch.uint8, device="cpu")
            for key, tensor in own.items():
                # A gate and an up that were cut from one matrix share the tensors that have no rows.
                is_shared = key in ("tensor_scale", "order", "places")
                state[f"{tables.get(module, name)}.{key}"] = tensor.clone() if is_shared else tensor
        for name, module in modules.items():
            if isinstance(module, QuantizedExperts):  # without ptxgen, its shape stops the model from loading
                state[f"{name}.down_proj"] = torch.empty(0, device="cpu")
        return state, {}


def adopt(model: Any) -> None:
    """Make `save_pretrained` write our format for a model that was swapped after it was loaded."""
    model.config.quantization_config = PtxgenConfig()
    model.hf_quantizer = PtxgenQuantizer(model.config.quantization_config)


def _untie(model: Any, layers: PackedLayers, checkpoint: Any) -> dict[str, str]:
    """transformers ties only parameters. This gives each head that is to share a packed embedding."""
    heads = {}
    for tied in list(model.all_tied_weights_keys.items()):
        head, table = (name.removesuffix(".weight") for name in tied)
        if head in layers or table in layers:
            del model.all_tied_weights_keys[tied[0]]
            if head not in layers and not checkpoint.has(head):
                heads[head] = table
            for prefix, each in model.named_modules():  # so that `tie_weights` passes over it
                if isinstance(each, PreTrainedModel) and each._tied_weights_keys:
                    own = tied[0].removeprefix(f"{prefix}.")
                    each._tied_weights_keys = {k: v for k, v in each._tied_weights_keys.items() if k != own}
    return heads


def _expect_keys_of(model: Any, modules: Iterable[str]) -> None:
    """transformers would report the tensors that are read here as unexpected."""
    prefix = f"{model.base_model_prefix}."
    patterns = {rf"^({re.escape(prefix)})?{re.escape(name.removeprefix(prefix))}\." for name in modules}
    model._keys_to_ignore_on_load_unexpected = patterns.union(model._keys_to_ignore_on_load_unexpected or ())


def _experts_form(model: Any, name: str, roles: dict[str, PackedMatrix]) -> ExpertsForm | None:
    if "weight" in roles:
        return None
    module = model.get_submodule(name)
    form = recognition.experts_form(module)
    if form is None or recognition.is_read_from_outside(model, name):
        raise UsageError(
            f"{name} is packed, but ptxgen does not recognise what {type(module).__name__} computes."
        )
    firsts = [{"gate"}] if form.rows == "ungated" else [{"gate", "up"}, {"gate_up"}]
    if "down" not in roles or roles.keys() - {"down"} not in firsts:
        raise UsageError(f"{name} has packed weights only for {' and '.join(sorted(roles))}.")
    return form


def _add_placeholder(module: torch.nn.Module, nbytes: int) -> None:
    """The parameters become plain attributes: transformers does not load those, but may initialise them."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, parameter.detach())
    placeholder = torch.empty(nbytes, dtype=torch.uint8, device="meta")
    module.register_buffer("placeholder", placeholder, persistent=False)


def _restore_parameters(module: torch.nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.Tensor) and value.is_meta:
            setattr(module, name, torch.nn.Parameter(value))


def _experts(module: torch.nn.Module, roles: dict[str, PackedMatrix], form: ExpertsForm) -> QuantizedExperts:
    pairs = {role: matrix.read() for role, matrix in roles.items()}
    if "gate_up" in pairs:
        pairs["gate"], pairs["up"] = zip(*map(form.split, pairs.pop("gate_up")), strict=True)
    packed = {role: ptxgen.pytorch.WeightModule(weight, bias=bias) for role, (weight, bias) in pairs.items()}
    for role, (floats, bias) in zip(("gate", "up", "down"), form.matrices(module), strict=True):
        if floats is not None:
            _check(packed[role], floats.shape, bias)
    return QuantizedExperts(form, **packed)


def _check(packed: Any, shape: tuple[int, ...], bias: torch.Tensor | None) -> None:
    """A bias that the model does not expect is kept: some GPTQ writers store zeros for every layer."""
    if (found := packed.as_weight().shape) != tuple(shape):
        raise UsageError(
            f"the checkpoint's weights are {found}, but the model's config asks for {tuple(shape)}."
        )
    if bias is not None and packed.bias is None:
        raise UsageError("the checkpoint lacks its bias.")
