"""Batches that are decoded or cropped on the device: workers send parcels, and one thread finishes them."""

from s3stream.loading.on_device.finishing import Finisher
from s3stream.loading.on_device.packing import ParcelMaker
from s3stream.loading.on_device.setup import DeviceWork, prepare_for_device

__all__ = ["DeviceWork", "Finisher", "ParcelMaker", "prepare_for_device"]
