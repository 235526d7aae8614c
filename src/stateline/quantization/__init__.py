"""Quantized weights: the interface in quant_method.py, and one file for each format.

To add a format, write a `QuantConfig` and a `QuantMethod`, and list the config in
`config.engine.QUANT_FORMATS`. fp8.py is the example.
"""
