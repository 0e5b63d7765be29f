"""What ESPnet's trainer is given: examples, batches, augmentations, a loss, a schedule, and safe checkpoints."""

from espnet2_aac.registry import Registry

AUGMENTATIONS = Registry(
    "augmentation",
    "augmentations",
    "augmentations_conf",
    {
        "specaug": "espnet2_aac.train.augment:SpecAugment",
        "token_dropout": "espnet2_aac.train.augment:TokenDropout",
    },
)
