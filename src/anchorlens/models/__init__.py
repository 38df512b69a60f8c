"""Loading and running models. Only this package knows which TransformerLens class it holds."""
