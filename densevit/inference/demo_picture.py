"""The demo's picture: new scenes above, and what the model makes of them below."""

from random import Random

from PIL import Image

from densevit.data.scenes import draw_scene
from densevit.inference.predictor import Predictor
from densevit.tasks.drawing import SMALLEST_SIDE as SIDE

GAP = 6


def demo_picture(predictor: Predictor, count: int = 3) -> Image.Image:
    sheet = Image.new("RGB", (count * (SIDE + GAP) - GAP, 2 * SIDE + GAP), "white")
    for index in range(count):
        scene, _ = draw_scene(Random(index), (SIDE, SIDE))
        sheet.paste(scene, (index * (SIDE + GAP), 0))
        # In grey, so that all colour below is the prediction's.
        sheet.paste(predictor(scene).draw(scene.convert("L")), (index * (SIDE + GAP), SIDE + GAP))
    return sheet
