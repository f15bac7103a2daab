"""Classify a photo with no acatool: python classify.py classifier.onnx IMAGE.

It also takes a model.onnx, for which it has to prepare the pixels itself.
"""

import json
import os
import sys

import numpy as np
from PIL import Image, ImageOps


def classify(model, file):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime is imported
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = session.get_modelmeta().custom_metadata_map
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if session.get_inputs()[0].name == "image":
        [probabilities] = session.run(None, {"image": np.asarray(image)})
    else:
        probabilities = with_own_preprocessing(session, about, image)
    return dict(zip(json.loads(about["classes"]), probabilities.tolist(), strict=True))


def with_own_preprocessing(session, about, image):
    channels, height, width = session.get_inputs()[0].shape[1:]
    image = image.convert("L" if channels == 1 else "RGB")
    left = top = 0
    if about.get("resize") != '"stretch"':  # this model sees the centre alone
        scale = json.loads(about["crop_fraction"]) * min(image.width / width, image.height / height)
        left = max(image.width - scale * width, 0) / 2
        top = max(image.height - scale * height, 0) / 2
    shown = (left, top, image.width - left, image.height - top)
    image = image.resize((width, height), Image.Resampling.BILINEAR, shown)
    pixels = np.atleast_3d(np.asarray(image, np.float32)).transpose(2, 0, 1) / 255

    [[logits]] = session.run(None, {"images": pixels[None]})
    powers = np.exp(logits - logits.max())
    return powers / powers.sum()


if __name__ == "__main__":
    print(classify(*sys.argv[1:]))
