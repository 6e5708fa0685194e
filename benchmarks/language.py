"""Real text as rows. Embeddings come from public models, and need the package `transformers`."""

import os
import sys
from pathlib import Path

import numpy as np

WORDNET = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
BATCH = 128


def token_embeddings() -> np.ndarray:
    """The 250,002 input vectors of XLM-RoBERTa (Facebook AI)."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("FacebookAI/xlm-roberta-base")
    return model.get_input_embeddings().weight.detach().numpy()


def glosses() -> list[str]:
    """The 117,659 definitions of WordNet 3.0 (Princeton University), with their examples."""
    if not WORDNET.is_dir():
        sys.exit(f"{WORDNET} is missing. Install Debian's wordnet-base, or set WORDNET.")
    return [
        line.split("| ", 1)[1]
        for part in ("noun", "verb", "adj", "adv")
        for line in (WORDNET / f"data.{part}").read_text().splitlines()
        if not line.startswith(" ")
    ]


def gloss_weights():
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(dtype=np.float32).fit_transform(glosses())


def gloss_embeddings() -> np.ndarray:
    import torch
    from transformers import AutoModel, AutoTokenizer

    texts = [text.split('; "')[0].strip() for text in glosses()]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=64)["input_ids"]
    model = AutoModel.from_pretrained(name).to(torch.bfloat16).eval()
    lengths, rows = np.array(list(map(len, tokens))), np.empty((len(texts), 384), np.float32)
    with torch.inference_mode():
        for length in np.unique(lengths):  # so that no batch needs padding
            alike = np.flatnonzero(lengths == length)
            for batch in np.split(alike, range(BATCH, len(alike), BATCH)):
                states = model(torch.tensor([tokens[row] for row in batch])).last_hidden_state
                rows[batch] = states.float().mean(dim=1).numpy()
    return rows
