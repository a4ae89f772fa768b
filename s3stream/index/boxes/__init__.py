"""Annotations for object detection: COCO, YOLO and Pascal VOC files, and the columns that hold them."""
