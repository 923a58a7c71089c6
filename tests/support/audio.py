"""The test clips in containers."""

import io

import av


def packed(samples, kind, codec, rate=16000, to_rate=None):
    """`samples` is int16, as [sample] or [sample, channel]."""
    file, layout = io.BytesIO(), "mono" if samples.ndim == 1 else "stereo"
    with av.open(file, "w", kind) as container:
        track = container.add_stream(codec, to_rate or rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "s16", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()
