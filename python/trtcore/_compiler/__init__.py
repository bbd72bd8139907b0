"""The one procedure of compiling, for any kind of model: calibrate, build, verify, search, diagnose and tune."""
