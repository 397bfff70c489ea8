"""Read labelled data sets in the COCO, YOLO and Pascal VOC formats.

Each format has one reader, which follows that format's own rules and returns the table that
`annotation_table` defines:

- `coco_dataset` reads COCO, with the parser `coco_json`.
- `yolo_dataset` reads YOLO, with `yolo_config` for ``data.yaml`` and `yolo_labels` for the rows.
- `voc_dataset` reads Pascal VOC.

The readers share `splits`, which chooses a part such as ``val``, and `label_files`, which finds the
label file of each photo. `class_pairing` pairs a model's classes with those of a data set, and
`dataset_photos` copies photos into a data set that npyolox writes.
"""
