"""The status page. Requests leave their records, and everything else is done on a timer or when asked.

    traffic.py   this router's requests     \\
    engines.py   the replicas' own counters  > page.py -> /status -> static/
    advice.py    what needs a person        /
    archive.py   finished requests -> stories.py -> /requests
"""
