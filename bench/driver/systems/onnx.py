"""`all-MiniLM-L6-v2` in ONNX Runtime, inside the driver's process, on every core."""

import os

import numpy as np
from numpy.typing import NDArray

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FULL_PRECISION = "onnx/model.onnx"
QUANTIZED = "onnx/model_quantized.onnx"
DIMENSIONS = 384


class Model:
    def __init__(self, file: str) -> None:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        defined = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        defined.padding = None
        self._tokenizer = defined.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        self._network = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, file), options)

    def embed(self, texts: list[str], batch_texts: int) -> NDArray[np.float32]:
        """Unit vectors, by mean pooling. The batches are sorted by their texts' counts of tokens."""
        tokens = [each.ids for each in self._tokenizer.encode_batch(texts)]
        lengths, vectors = np.array([len(each) for each in tokens]), np.zeros((len(texts), DIMENSIONS), np.float32)
        for batch in np.split(np.argsort(lengths), range(batch_texts, len(texts), batch_texts)):
            mask = (np.arange(lengths[batch].max()) < lengths[batch, None]).astype(np.int64)
            ids = np.zeros_like(mask)
            ids[mask == 1] = np.concatenate([tokens[row] for row in batch])
            states = self._network.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            vectors[batch] = (states * mask[..., None].astype(np.float32)).sum(axis=1)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors
