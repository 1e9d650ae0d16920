"""Every configuration field and its default. Presets in configs/ start from here."""

from ml_collections import ConfigDict


def default_config() -> ConfigDict:
    """The defaults. A section named after a method, such as `biat`, sets that method's fields."""
    return ConfigDict(
        {
            "method": "supervised",
            "recipe": "tuned",  # Of the papers' presets. Or "published" or "strong".
            "seed": 0,
            "num_steps": 1000,
            "batch_size": 32,  # Source images per step, and as many shots if there are any.
            "unlabeled_ratio": 1,  # Unlabeled target images for each source image.
            "selection": "last",  # Or "validation": the best step on labeled validation images.
            "patience": 0,  # Stop after this many validations without a new best; 0 never stops.
            "log_every": 50,
            "eval_every": 500,
            "checkpoint_every": 500,
            "report": True,  # Write report.html after the run.
            "data": {
                "dataset": "",  # Empty: `source` and `target` are paths or tfds:NAME/SPLIT.
                "root": "",
                "source": "",
                "target": "",
                "classes": (),  # Without a source, the class names. With one, those to describe.
                "descriptions": (),  # For each of `classes`, the text that the VLM reads.
                "labeled": "",  # Labeled target images, instead of `shots`.
                "test": "",  # Labeled images to score, instead of the target's own labels.
                "shots": 0,  # Labeled target images per class.
                "validation": 0,  # Validation images per class, where the split is seeded.
                "splits": "",  # A directory of published split lists.
                "resize": 256,
                "crop": 224,
                "resample": "",  # Pillow's filter for that resize. Empty: the backbone's own.
                "augment": "crop",  # Or "resized_crop", "strong" or "none".
                "min_crop_area": 0.08,  # The minimum area fraction of an image in a resized crop.
                "flip": True,
                "ten_crop": False,  # Also score the result on ten crops of each test image.
                "device_budget_gb": 4.0,  # Larger training sets stream from the disk.
            },
            "model": {
                "backbone": "resnet50",
                "weights": "",  # A file, a Hugging Face name or "random". Empty: the default.
                "freeze": "none",  # Or "all", the last frozen stage, or "-N" to train the last N.
                "lora_rank": 0,  # If positive, the other stages train only adapters of this rank.
                "cache_frozen": None,  # Run frozen stages once per image, unaugmented. None: auto.
                "bundle_frozen": True,  # Keep a copy of the frozen weights in the run directory.
                "bottleneck": 256,  # Width of a new layer before the head; 0 omits it.
                "bottleneck_norm": False,  # BatchNorm and ReLU after that layer.
                "initializer": "pytorch",  # Of that layer and the head. Or "xavier".
                "norm_by_domain": False,  # Separate BatchNorm statistics for unlabeled images.
                "target_statistics": False,  # Its running statistics then follow only those.
                "head": "",  # "linear", "normalized" or "cosine"; empty: the method's own.
                "temperature": 0.05,
                "large_teacher": False,  # Use the VLM (SigLIP), if the method supports one.
                "large_teacher_weights": "",  # A directory or a Hugging Face name. Empty: default.
                "large_teacher_images": 0,  # The VLM's image limit. 0: 600 on a CPU, else all.
                "fine_tune": "false",  # Or "true", or "auto": where a labeler has no evidence.
                "fine_tune_backbone": "",  # Empty: resnet18_compact on a CPU, else resnet50.
                "fine_tune_weights": "",  # Like `weights`, for that backbone.
                "fine_tune_steps": 0,  # Of each phase. 0: 100 for resnet18_compact, else 300.
                "precision": "auto",  # Or "float32" or "bfloat16".
                "int8": False,  # Whether "auto" is int8 for a fully frozen DINOv2 on a CPU.
            },
            "optimizer": {
                "kind": "sgd",  # Or "adamw".
                "learning_rate": 0.01,  # Of new layers.
                "backbone_scale": 0.1,  # Pretrained layers learn at this fraction of it.
                "momentum": 0.9,
                "nesterov": True,
                "weight_decay": 5e-4,
                "decay_gamma": 1e-3,  # The rate decays as (1 + gamma * step) ** -power.
                "decay_power": 0.75,
                "warmup_steps": 0,  # The length of the linear learning rate warmup.
                "clip_norm": 0.0,  # The maximum gradient norm of a stage; 0 disables clipping.
                "average_decay": None,  # Of the weight average; 0 disables it. None: the method's.
            },
        }
    )
