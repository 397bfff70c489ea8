"""Work out how to prepare a model's input and how to read its outputs.

Start with `recognise`, which lists the questions and the order in which each source of an answer is
tried. `recipe_comparison` can afterwards use the user's photos to check what had to be assumed.
"""
