"""Files in and out: images, video, class names and results."""
