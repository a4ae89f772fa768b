"""The work of the training process on a device: copying batches there, decoding, cropping and caching."""
