"""Markers that skip the tests that need a GPU, or a package that an older Python or torch lacks."""

from importlib.util import find_spec

import pytest
import torch
from torchvision import tv_tensors

HAS_TORCHCODEC = find_spec("torchcodec") is not None
HAS_KEYPOINTS = hasattr(tv_tensors, "KeyPoints")
HAS_TRANSFORMERS = torch.__version__ >= "2.6"
needs_gpu = pytest.mark.gpu
needs_torchcodec = pytest.mark.skipif(not HAS_TORCHCODEC, reason="needs the `gpu` extra")
needs_keypoints = pytest.mark.skipif(not HAS_KEYPOINTS, reason="needs torchvision 0.23")
needs_transformers = pytest.mark.skipif(not HAS_TRANSFORMERS, reason="transformers needs torch 2.6 or later")
