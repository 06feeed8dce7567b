"""What capprov says to its user: errors and progress."""
