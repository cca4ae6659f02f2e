"""What `from_pretrained` runs for a model that was saved prepared. Importing it registers it."""

from collections.abc import Callable
from typing import Any

from safetensors import safe_open
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._model import description
from . import _compat
from ._prepare import MODELS
from ._transformers import GUARD, METHOD, QUANTIZER_ENTRY


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, **described: Any) -> None:
        vars(self).update(described)


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    """Prepares the model once it has its weights, so no range is cast, offloaded or initialized."""

    requires_calibration = True

    def update_attn_implementation(self, config: Any) -> Any:
        """The only call that has the config before the files are looked for."""
        if getattr(config, GUARD[0], None) == GUARD[1]:
            delattr(config, GUARD[0])
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = kwargs["checkpoint_files"] or ()
        if not self._files or not all(each.endswith(".safetensors") for each in self._files):
            raise ValueError("a prepared model loads only from the files of save_pretrained")
        _compat.expect_other_keys(model, QUANTIZER_ENTRY.pattern)

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """The weights are as the saved class has them. Another class may need its renamings."""
        is_same = type(model).__name__ in (model.config.architectures or ())
        return [] if is_same else [e for e in weight_conversions if not hasattr(e, "operations")]

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        # As any prepared model, it can be cast, compiled and trained.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        stored, state = self.quantization_config.to_dict(), {}
        for path in self._files:
            with safe_open(path, "pt") as file:
                keys = filter(QUANTIZER_ENTRY.search, file.keys())
                state.update({key: file.get_tensor(key).float().numpy() for key in keys})
        rename = _renaming(model, stored.get("layers", {}))

        def names() -> dict[str, str]:
            return {name: rename(name) for name, _ in MODELS.named_layers(model)}

        description.prepare_as(MODELS, model, names(), stored)
        description.share_as(MODELS.named_layers(model), names(), stored)
        description.load_state(MODELS.named_layers(model), names(), state)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _renaming(model: Any, stored: Any) -> Callable[[str], str]:
    """The file may be of a model with a head and this one have none, or the other way round."""
    prefix, names = model.base_model_prefix, [name for name, _ in model.named_modules()]
    ways: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: f"{prefix}.{name}".rstrip("."),
        lambda name: name.removeprefix(f"{prefix}."),
    ]
    return max(ways, key=lambda rename: sum(rename(name) in stored for name in names))
