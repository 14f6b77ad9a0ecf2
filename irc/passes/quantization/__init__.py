"""Quantization to int8.

One pass marks values with Quantize and Dequantize, and a later one turns the operators between the
marks into integer ones. A model that comes quantized has the marks already.
"""
