"""What a model keeps between calls: finding it, undoing changes to it, and telling what an engine can carry."""
