"""A helper that lets a test see how often the network runs, and on how many images."""

from npyolox.model.session import Model


def record_batch_sizes(monkeypatch):
    """Return an empty list, to which each later run of any model appends its batch size.

    The recording stops at the end of the test.
    """
    batch_sizes = []
    original_run = Model.run

    def recording_run(model, tensor, *args, **kwargs):
        batch_sizes.append(len(tensor))
        return original_run(model, tensor, *args, **kwargs)

    monkeypatch.setattr(Model, "run", recording_run)
    return batch_sizes
