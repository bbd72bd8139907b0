"""trtexec's command line, and that of TensorRT-RTX's tool, which trtcore takes when it is given no command."""
