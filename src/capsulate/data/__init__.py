"""Named datasets and users' images, as tensors of bytes: reading, preprocessing, splits and augmentation."""

from capsulate.data.augmentation import augment, warp
from capsulate.data.dataset import Dataset, Skipped, Split, rows_of
from capsulate.data.decoding import Decoded, decode_images
from capsulate.data.loading import load_dataset, load_split
from capsulate.data.paths import find_images
from capsulate.data.pixels import ImageSource
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.given import Data, on_disk
from capsulate.data.readers.named import SAMPLE
from capsulate.data.summary import Summary, contact_sheet, summarize
from capsulate.options.augmentation import Augmentation
from capsulate.options.data import DataOptions
