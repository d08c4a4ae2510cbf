"""HTTP in and out: the route table, forwarding, errors and the admin port."""
