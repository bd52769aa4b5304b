"""Reading data as the commands do."""

from capsulate.data import DataOptions, announce, load_dataset, scan


def load_source(data, options=None, min_side=1):
    """Scan and load, and print the notices of both."""
    options = options or DataOptions()
    manifest = scan(data, options)
    announce(manifest.notices)
    dataset = load_dataset(manifest, options, min_side)
    announce(dataset.notices)
    return dataset
