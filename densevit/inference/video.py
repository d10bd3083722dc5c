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

from densevit.console import warn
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
            start, time = None, -1 / float(self.rate)
            for number, frame in enumerate(file.decode(stream)):
                start = frame.time if start is None else start
                # Raw streams have no times, and joined recordings may go back in time.
                stated = time if frame.time is None else frame.time - start
                time = stated if stated > time else time + 1 / float(self.rate)
                pixels = frame.to_ndarray(format="gray" if self.grey else "rgb24")
                yield Frame(number, time, np.rot90(pixels, round(frame.rotation / 90)))
            if time < 0:
                raise UserError(f"{self.path} has no frame that can be decoded. Export it again.")
            # Matroska and AVI files that were cut off just end. Sound that goes on looks the same.
            promised = max((file.duration or 0) / av.time_base, stream.frames / float(self.rate))
            if promised > time + 1 / self.rate + 1:
                warn(f"{self.path} should last {promised:.1f} s, but its last frame is at {time:.1f} s.")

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
            with av.open(os.path.abspath(self.path), metadata_errors="replace") as file:
                if not isinstance(stream := file.streams.best("video"), av.VideoStream):
                    raise UserError(f"{self.path} holds no pictures. Give a video.")
                yield file, stream
        except av.FFmpegError as error:
            raise UserError(f"{self.path} cannot be decoded ({error.strerror}). Export it again.") from error
