"""Which nets get zero channels unasked. It needs no torch, so that `fit` can ask too."""

from acatool.config.presets import TRAINING_RECIPES
from acatool.plan.shape import COMPACT, LAYOUTS, Shape

BLOCK = 16  # channels: onnxruntime's block with AVX-512, and two of them with AVX2


def is_padded_by_default(shape: Shape) -> bool:
    """Tell whether a net's usual file has zero channels. They must not undo what `fit` promised.

    `fit` allows for them in a compact net. Others would lose too much width, so they are padded
    only at the sizes that a layout or a recipe gives by itself.
    """
    if shape.layout == COMPACT:
        return shape.padded and shape.width(0) >= BLOCK
    layout, recipes = LAYOUTS[shape.layout], TRAINING_RECIPES[shape.layout].values()
    sizes = {(layout.channels, layout.cells), *((each.channels, each.cells) for each in recipes)}
    return shape.padded and (shape.channels, shape.cells) in sizes
