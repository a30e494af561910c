"""What a policy takes and gives, and the networks that agents, the judge and export share."""
