"""Classify an image with an exported file, and no acatool: python classify.py MODEL IMAGE."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def classify(model, file):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = session.get_modelmeta().custom_metadata_map
    channels, height, width = session.get_inputs()[0].shape[1:]

    image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if channels == 1 else "RGB")
    scale = json.loads(about["crop_fraction"]) * min(image.width / width, image.height / height)
    left = max(image.width - scale * width, 0) / 2
    top = max(image.height - scale * height, 0) / 2
    centre = (left, top, image.width - left, image.height - top)
    image = image.resize((width, height), Image.Resampling.BILINEAR, centre)
    pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / 255

    [[logits]] = session.run(None, {"images": pixels[None]})
    powers = np.exp(logits - logits.max())
    return dict(zip(json.loads(about["classes"]), powers / powers.sum(), strict=True))


if __name__ == "__main__":
    print(classify(*sys.argv[1:]))
