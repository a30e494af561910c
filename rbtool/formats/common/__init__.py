"""What several formats share. Nothing here imports a format."""
