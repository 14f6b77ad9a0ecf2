"""This package describes the RK3588's NPU: its registers, memory layout, tasks and costs.

It knows nothing about graphs. docs/internals/hardware.md explains the units and the terms.
"""
