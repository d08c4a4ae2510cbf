"""From a request to tokens to fingerprints. No sockets and no clock."""
