"""What a user would write in place of Capsulate: the same backbone through transformers, and a linear probe.

python benchmarks/short_script.py trashnet/
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel

SIDE, BATCH = 196, 16  # Capsulate chooses that side for these images too.
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

network = AutoModel.from_pretrained("facebook/dinov2-small").eval()


@torch.no_grad()
def features_and_labels(folder: Path) -> tuple[np.ndarray, list[str]]:
    files, features = sorted(folder.glob("*/*")), []
    for start in range(0, len(files), BATCH):
        images = [Image.open(file).convert("RGB").resize((SIDE, SIDE)) for file in files[start : start + BATCH]]
        pixels = (np.stack(images).astype(np.float32) / 255 - MEAN) / STD
        tokens = network(torch.from_numpy(pixels).permute(0, 3, 1, 2)).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy())
    return np.concatenate(features), [file.parent.name for file in files]


data = Path(sys.argv[1])
probe = LogisticRegression(max_iter=1000).fit(*features_and_labels(data / "train"))
print(probe.score(*features_and_labels(data / "test")))
