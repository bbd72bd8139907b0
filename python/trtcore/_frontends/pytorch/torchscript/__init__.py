"""TorchScript as the model to compile."""
