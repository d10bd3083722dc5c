"""Reads and writes videos a frame at a time, with PyAV."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from densevit.errors import UserError

_TICKS = 90_000  # in a second of a written video; all usual frame rates divide it
_BT601 = 6  # FFmpeg's number for the colour matrix that frames are converted by


class Frame(NamedTuple):
    """A video's picture, as a player shows it."""

    number: int  # from 0
    time: float  # in seconds from the first frame
    image: np.ndarray  # uint8 [H, W, 3] in RGB order, or [H, W] if grey was asked for


class Video:
    """Iterating gives its frames. A file that cannot be decoded raises `UserError` where the fault lies."""

    def __init__(self, path: Path, grey: bool = False) -> None:
        self.path, self.grey = path, grey
        with self._opened() as (_, stream):
            self.rate = stream.guessed_rate or Fraction(25)
            self.pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
            self.length = stream.frames or None

    def __iter__(self) -> Iterator[Frame]:
        with self._opened() as (file, stream):
            # Without threads across frames, with which FFmpeg drops damaged ones in silence.
            start, time, rotation = None, -1 / float(self.rate), None
            for number, frame in enumerate(self._decoded(file, stream)):
                start = frame.time if start is None else start
                # Raw streams have no times, and joined recordings may go back in time.
                stated = time if frame.time is None else frame.time - (start or 0)
                time = stated if stated > time else time + 1 / float(self.rate)
                if frame.rotation != rotation:  # a frame whose side data is read waits for the collector
                    rotation, matrix = frame.rotation, frame.side_data.get("DISPLAYMATRIX")
                    across, down = (
                        np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].T
                        if matrix
                        else np.eye(2)
                    )
                pixels = frame.to_ndarray(format="gray" if self.grey else "rgb24")
                pixels = pixels if abs(across[0]) >= abs(across[1]) else pixels.swapaxes(0, 1)
                steps = [-1 if max(axis, key=abs) < 0 else 1 for axis in (down, across)]
                yield Frame(number, time, pixels[:: steps[0], :: steps[1]])
            if time < 0:
                raise UserError(f"{self.path} has no frame that can be decoded. Export it again.")

    def _decoded(self, file: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        """Matroska and AVI files that were cut off just end. The sound counts too, as it may go on longer."""
        end = 0.0
        for packet in file.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream:
                yield from stream.decode(packet)
        promised = max((file.duration or 0) / av.time_base, float(stream.frames * (stream.time_base or 0)))
        # MPEG's streams state no length, so FFmpeg guesses one.
        if end and promised > end + 1 / float(self.rate) + 1 and not file.format.name.startswith("mpeg"):
            raise UserError(f"{self.path} is cut off at {end:.1f} of {promised:.1f} s. Copy it again.")

    @contextmanager
    def writing(self, path: Path) -> Iterator[Callable[[Image.Image, float], None]]:
        """Gives a function that adds a picture at a time. The H.264 file plays even after an interruption."""
        with av.open(os.path.abspath(path), "w") as file:
            stream = file.add_stream("libx264", self.rate, dict(preset="veryfast", crf="20"))
            codec = stream.codec_context
            codec.pix_fmt, codec.colorspace, codec.time_base = "yuv420p", _BT601, Fraction(1, _TICKS)
            codec.sample_aspect_ratio = self.pixel_aspect

            def add(picture: Image.Image, time: float) -> None:
                if not codec.is_open:  # all frames are resized to the first, and the codec needs even sides
                    codec.width, codec.height = (side + side % 2 for side in picture.size)
                frame = av.VideoFrame.from_ndarray(np.asarray(picture))
                frame.pts, frame.time_base = round(time * _TICKS), Fraction(1, _TICKS)
                file.mux(stream.encode(frame))

            try:
                yield add
            finally:
                if codec.is_open:
                    file.mux(stream.encode())

    @contextmanager
    def _opened(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        try:
            # FFmpeg takes a relative name with a colon for an address.
            with av.open(os.path.abspath(self.path)) as file:
                if not isinstance(stream := file.streams.best("video"), av.VideoStream):
                    raise UserError(f"{self.path} holds no pictures. Give a video.")
                yield file, stream
        except av.FFmpegError as error:
            raise UserError(f"{self.path} cannot be decoded ({error.strerror}). Export it again.") from error
