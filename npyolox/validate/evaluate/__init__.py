"""Measure how accurate a model is, for ``npyolox eval``.

`evaluation` is the entry point, and calls the other modules in this order:

1. `ground_truth` reads the data set, and `prelabels` checks whether a model wrote its labels.
2. `predictions` runs a model, or `saved_results` reads a results file. `coco_results` interprets
   the ids of COCO results, and `consistency` refuses results that clearly do not fit the labels.
3. `class_selection` decides which classes count.
4. `scoring` matches detections with objects, and computes AP and the best thresholds.

`report` holds the result types, and `plot` draws them.
"""
