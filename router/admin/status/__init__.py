"""The status page. Requests leave their records, and everything else is done on a timer or when asked.

    traffic.py    this router's ended requests  \\
    under_way.py  those that wait or run         > advice.py, page.py -> /status -> static/
    engines.py    the replicas' own counters    /
    archive.py, under_way.py -> search.py -> stories.py -> /requests
"""
