"""Hybrid Batch Normalisation for any PyTorch loop, with or without a federation."""

from fedkeel.nn._calibrate import calibrate
from fedkeel.nn._convert import convert
from fedkeel.nn._layer import HybridBatchNorm

__all__ = ["HybridBatchNorm", "calibrate", "convert"]
