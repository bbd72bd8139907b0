"""The compiler, which calibrates, builds, verifies, searches for pins, diagnoses and tunes any kind of model."""
