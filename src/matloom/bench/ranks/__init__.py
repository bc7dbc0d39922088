"""What the scaling suite runs on every rank. Its modules import torch."""
