"""The host's side of images and video."""
