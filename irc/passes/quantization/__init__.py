"""Quantization to int8.

One pass inserts Quantize and Dequantize nodes, which are called marks, and a later one turns the
operators between the marks into integer ones. A model that is already quantized has its marks.
"""
