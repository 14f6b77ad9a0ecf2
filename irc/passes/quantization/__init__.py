"""int8: one pass marks values with Quantize and Dequantize, and another makes integer operators.

Models that come quantized already have the marks, and need only the second.
"""
