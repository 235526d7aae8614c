"""Quantized weights: a `QuantConfig` reads a family of checkpoints, and a `QuantMethod` runs them.

The methods are in fp8.py and packed.py. `config.engine.QUANT_FORMATS` lists the readers.
"""
