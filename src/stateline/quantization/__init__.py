"""Quantized weights, with one file for each format. fp8.py is the example.

A format is a `QuantConfig` and a `QuantMethod`, and is listed in `config.engine.QUANT_FORMATS`.
"""
