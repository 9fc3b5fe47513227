"""Pictures: overlays, sample sheets and the training report."""
