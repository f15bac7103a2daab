"""Opening and splitting data in one step."""

from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.data.splits import split
from acatool.plan.shape import parse_image_size


def open_data(data, data_dir=None, image_size=None, **options):
    sides = parse_image_size(image_size) if image_size else None
    options |= {"data": data, "data_dir": data_dir}
    return split(open_images(options, Preprocessing(sides=sides)))
