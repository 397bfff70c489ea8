"""Make pictures: photos with labelled boxes drawn on them, and Matplotlib figures.

`boxes` holds the public `draw_boxes`, and `verdicts` draws the results of a comparison or an
evaluation. Both choose colours and label texts with `style`, and draw with `painting`, which
positions the labels with `labels`. `encoding` turns a finished picture into an image file.
`figures` creates and saves the figures of the commands that plot.
"""
