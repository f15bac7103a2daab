"""Write scikit-learn's handwritten digits as image files, with one folder for each class.

python examples/digit_folders.py photos
"""

import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

digits, root = load_digits(), Path(sys.argv[1])
root.mkdir()  # it refuses a folder that is there, which may hold your own photos
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    (root / str(label)).mkdir(exist_ok=True)
    image = Image.fromarray((pixels * 255 / 16).astype("uint8"))
    image.resize((32, 32)).save(root / str(label) / f"{number}.png")
