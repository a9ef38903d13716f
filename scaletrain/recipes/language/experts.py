"""LoRA on a parameter that is no layer's weight, such as fused experts, in a way that a sharded backend can run."""

from typing import Any

from peft.tuners.lora import ParamWrapper


class ShardableParamWrapper(ParamWrapper):
    """peft's forward registers a parametrization, and so writes to a weight that is only a gathered copy."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        weight = self.get_param()
        for adapter in self.active_adapters:
            if adapter in self.lora_A:
                weight = weight + self.get_delta_weight(adapter)
        attributes = vars(self.get_base_layer())
        attributes[self.parameter_name] = weight  # Python finds it before torch looks among the parameters
        try:
            return self.base_layer(x, *args, **kwargs)
        finally:
            del attributes[self.parameter_name]
