"""Lets transformers load this model. Its implementation is in the package hrope."""

from hrope.export import model


class HropeConfig(model.HropeConfig):
    pass


class HropeForCausalLM(model.HropeForCausalLM):
    config_class = HropeConfig
    copies = {target: __package__ + copy for target, copy in {}.items()}
