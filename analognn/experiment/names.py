"""The names that flags and files choose from. Importing this costs nothing."""

DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10")
MODELS = ("mlp", "cnn", "cnn9", "resnet18")
HARDWARE = ("digital", "signal-chain", "pcm", "reram", "isaac", "prime", "hermes", "pulsed", "mzi", "ring")
