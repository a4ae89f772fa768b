"""torchvision's transforms for a whole batch, with a draw for each image. Only this package imports it.

Parameters are drawn, and images are grouped, in numpy on the CPU. No value is ever read back from the device.
"""
