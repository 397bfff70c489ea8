"""This package reads video that arrives over time: from addresses, camera devices and pipes.

A *live* source, such as a camera, has no end, is reconnected when it fails, and may drop frames.
Any other source is a *file*: every frame is read, and its end is the end. The address, the type of
an HTTP reply or the user's ``live`` option says which one a source is. Timing never does.

A frame passes through these modules, in this order:

    source.py       What the user named: its kind, its safe name, and whether it is live.
    connection.py   Opens one connection, with the module for its kind: network.py (RTSP and RTMP),
                    http.py, devices.py, pipes.py, or repeating.py (snapshots).
    decoding.py     Decodes the connection's packets into frames.
    reader.py       Runs those two on one thread per source. It reconnects, and numbers the frames.
    inbox.py        Holds one waiting frame per source, in the order of their turns.
    receiver.py     Takes the frames out of the inbox, on the thread that iterates over the stream.

`npyolox.deploy.streaming` then detects in each frame, as it does in a photo.

The other modules support those: `address` parses URLs, `tls` checks certificates, `failures` words
the errors, `status` describes changes of a connection, and `options` holds the user's settings.
"""
