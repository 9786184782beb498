"""Files that hold many items: the tiles of a large image, the frames of a video, and the slices of a stack."""
