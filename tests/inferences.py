"""A helper that lets a test see how often the network runs, and on how many images."""

from npyolox.model.session import Model


def record_batch_sizes(monkeypatch):
    """Return a list that starts empty, and to which every run of a model adds its batch size.

    The recording stops at the end of the test.
    """
    batch_sizes = []
    original_run = Model.run

    def recording_run(model, tensor, *args, **kwargs):
        batch_sizes.append(len(tensor))
        return original_run(model, tensor, *args, **kwargs)

    monkeypatch.setattr(Model, "run", recording_run)
    return batch_sizes
