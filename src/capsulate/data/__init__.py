"""Named datasets and users' images, as tensors: reading, preprocessing, splits and augmentation.

`scan` lists any source in a `Manifest`, `load_dataset` draws its split and decodes it, and `write_manifest` stores it.
"""

from capsulate.data.augmentation import augment, warp
from capsulate.data.dataset import Dataset, Split, rows_of
from capsulate.data.decoding import Decoded, decode_images
from capsulate.data.duplicates import Duplicates
from capsulate.data.facts import DataFacts, survey
from capsulate.data.leaks import describe_leaks, leaked_images
from capsulate.data.loading import decode_split, load_dataset, load_listed, load_split, load_splits
from capsulate.data.manifest import LeftOut, Manifest, SplitName
from capsulate.data.manifest_file import MANIFEST_FILE, changed_tables, read_manifest, write_manifest
from capsulate.data.notices import Notice, Skipped, announce
from capsulate.data.paths import find_images
from capsulate.data.pixels import ImageSource
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.named import SAMPLE
from capsulate.data.readers.sources import require_in_place
from capsulate.data.scanning import Data, choose_split, scan, scan_split
from capsulate.data.sizing import USUAL_SIDE
from capsulate.data.summary import Summary, contact_sheet, summarize
from capsulate.options.augmentation import Augmentation
from capsulate.options.data import DataOptions
