"""The second front end: a Gateway API endpoint picker, which a gateway asks over ext_proc."""

import os

# gRPC reads this when it is first imported. The router's helpers are started with fork and exec and
# never use gRPC, whose fork handlers would stall each start and write to the log.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
