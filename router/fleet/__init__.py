"""Which replicas exist, what they serve and how they are doing."""
