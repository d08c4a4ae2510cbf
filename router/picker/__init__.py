"""The second front end: a Gateway API endpoint picker, which a gateway asks over ext_proc."""
