"""The LightningModule, its callbacks, and one training job from start to end."""
