"""An encoder's features for a labelled data set."""

from contextlib import closing

import torch
from torch import Tensor

from untaught.core.encoder import Encoder
from untaught.data_pipeline.errors import UserError
from untaught.data_pipeline.executors import ExecutorName
from untaught.data_pipeline.index import NO_LABEL, Index
from untaught.data_pipeline.loader import Loader

_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**24}  # a CPU is fastest when activations stay in its cache


@torch.no_grad()
def extract_features(
    encoder: Encoder, index: Index, executor: ExecutorName, device: torch.device, bf16: bool = False
) -> Tensor:
    """[images, width] in fp32, on `device`."""
    loader = Loader(index, [encoder.view], encoder.normalisation, executor, device, torch.get_num_threads())
    batch_size = min(max(_PIXELS_PER_BATCH[device.type] // encoder.image_size**2, 16), 1024)
    encoder.to(device)
    with (
        closing(loader.load_in_order(torch.arange(len(index)), batch_size)) as batches,
        torch.autocast(device.type, torch.bfloat16, enabled=bf16),
    ):
        return torch.cat([encoder(batch.views[0]).float() for batch in batches])


def labels_by_name(index: Index, classes: tuple[str, ...]) -> Tensor:
    """The images' labels as positions in `classes`, so that a missing folder shifts nothing."""
    if unlabelled := int((index.labels == NO_LABEL).sum()):
        raise UserError(
            f"{unlabelled} images have no label, such as {index.locations((index.labels == NO_LABEL).nonzero()[0])[0]}. "
            "Evaluation needs one folder per class, or a label column."
        )
    if unknown := sorted(set(index.classes) - set(classes)):
        raise UserError(
            f"The test set has classes that the training set lacks: {', '.join(unknown[:5])}. "
            "Classes are matched by name."
        )
    position = {name: label for label, name in enumerate(classes)}
    return torch.tensor([position[name] for name in index.classes])[index.labels]
