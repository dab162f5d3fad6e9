"""Pictures of one coloured shape at the top or the bottom, drawn from a seed, with their right descriptions."""

import itertools
import random

from PIL import Image, ImageDraw

QUESTION = "What is drawn here?"
SIDE = 256
COLOURS = {"red": (215, 35, 35), "green": (30, 160, 60), "blue": (35, 70, 215), "yellow": (240, 205, 20)}
SHAPES = ("circle", "square", "triangle")
HEIGHTS = {"top": 0.25, "bottom": 0.75}


def draw(colour, shape, place, seed=0):
    generator = random.Random(seed)
    picture = Image.new("RGB", (SIDE, SIDE), (generator.randint(235, 255),) * 3)
    x = generator.randint(52, SIDE - 52)
    y = HEIGHTS[place] * SIDE + generator.randint(-12, 12)
    radius = generator.randint(28, 48)
    pen = ImageDraw.Draw(picture)
    if shape == "circle":
        pen.circle((x, y), radius, fill=COLOURS[colour])
    else:
        sides = 4 if shape == "square" else 3
        pen.regular_polygon((x, y, radius), sides, fill=COLOURS[colour])
    return picture


def describe(colour, shape, place):
    return f"{colour} {shape}, {place}"


def split():
    """The combinations to train on, and the quarter of them that is held out."""
    combinations = list(itertools.product(COLOURS, SHAPES, HEIGHTS))
    random.Random(0).shuffle(combinations)
    return combinations[6:], combinations[:6]
