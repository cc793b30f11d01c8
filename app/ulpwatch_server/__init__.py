"""The web service: the JSON API and the dashboard. It is private, so programs use the HTTP routes.

Imports run downwards through these layers:

    main, commands, demo                    the application, and the commands that work on its data
    projects, compare, monitoring, backup
    runs, retention, notifications
    results
    history, tensors, workers
    auth                                    who is asking, and what they may do
    web                                     dependencies, errors, limits and headers for all routes
    service                                 one object with the database, the tensor store and the broker
    broker, commits, logs, storage
    db, settings

A new route goes in its noun's `api.py` (JSON) or `pages.py` (HTML), and is listed in `auth/permissions.py`.
A new router is listed in `main.py`. The pages' templates are in the repository's `templates/`.
"""
