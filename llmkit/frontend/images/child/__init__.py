"""The child process that decodes and resizes images. No decoder runs in the host."""
