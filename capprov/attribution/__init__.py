"""TrackStar gradients and scores."""
