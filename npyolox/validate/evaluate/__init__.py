"""Measure how accurate a model is, for ``npyolox eval``.

The measure is COCO's average precision (AP). The modules share these words:

- The *ground truth*, ``truth`` in the code, is the table of photos and annotated boxes that a
  reader in `npyolox.io.datasets` returns. Its ``images`` are the photos that are scored.
- A *class* is one of the model's outputs, and a *category* is a class of the ground truth. A
  *pairing* says which category each class belongs to.
- A *split* is a part of a data set, such as ``train`` or ``val``.
- A *note* is a sentence for the user, which the report prints.

`evaluation` is the entry point, and calls the other modules in this order:

1. `ground_truth` reads the data set, and `prelabels` checks whether a model wrote its labels.
2. `predictions` runs a model, or `saved_results` reads a results file. `coco_results` interprets
   the ids of COCO results, and `consistency` notices results that clearly do not fit the labels.
3. `class_selection` decides which categories are scored.
4. `scoring` matches detections with annotated boxes, and computes precision and the best
   confidence thresholds.

`report` holds the result types, and `plot` draws them.
"""
