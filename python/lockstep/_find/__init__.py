"""What a script trains: the model, its optimizers, its EMA and its ranks."""
