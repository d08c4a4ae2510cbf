"""Which replica, and when. No I/O, and time is passed in, so the simulator runs this code too."""
