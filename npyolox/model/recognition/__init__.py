"""Work out how to prepare a model's input and how to read its outputs.

Start with `recognise`, which lists the facts to find, and the sources to try for each fact.
`recipe_comparison` can afterwards use the user's photos to check what had to be assumed.
"""
