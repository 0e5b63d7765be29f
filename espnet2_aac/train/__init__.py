"""What ESPnet's trainer is given: examples, batches, augmentations, a loss, a schedule, and safe checkpoints."""

from espnet2_aac.registry import Registry

AUGMENTATIONS = Registry(
    "augmentation",
    "augmentations",
    "augmentations_conf",
    {
        "specaug": "espnet2_aac.train.specaug:SpecAugment",
        "token_dropout": "espnet2_aac.train.token_dropout:TokenDropout",
    },
)
